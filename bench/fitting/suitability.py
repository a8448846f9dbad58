"""Whether a defence applies to a model and its data."""

from attacks.faults import one_line
from bench.config.defense_plugin import DefensePlugin
from bench.errors import PLUGIN_ERRORS
from bench.models.model_and_data import ModelAndData


def why_unsuited(plugin: DefensePlugin, model_and_data: ModelAndData) -> str | None:
    if plugin.declared.requires("head") and model_and_data.head.path is None:
        return f"it needs a last linear layer, but {model_and_data.head.problem}"
    if plugin.declared.requires("train") and model_and_data.train is None:
        return "it needs a training split, and there is none"
    for part in plugin.parts or [plugin]:
        if part.declared.unsuited:
            model = model_and_data.undefended()
            try:
                reason = part.instance.unsuited(model, model_and_data.test.shape)  # type: ignore[attr-defined]
            except PLUGIN_ERRORS as error:
                reason = f"its `unsuited` raised {one_line(error)}"
            if reason:
                return str(reason).rstrip(".")
    return None
