"""Whether a defence applies to a model and its data."""

from bench.errors import PLUGIN_ERRORS, one_line
from bench.experiment.defense_plugin import DefensePlugin
from bench.models.model_and_data import ModelAndData


def why_unsuited(plugin: DefensePlugin, subject: ModelAndData) -> str | None:
    if plugin.declared.requires("head") and subject.head.path is None:
        return f"it needs a last linear layer, but {subject.head.problem}"
    if plugin.declared.requires("train") and subject.train is None:
        return "it needs a training split, and there is none"
    for part in plugin.parts or [plugin]:
        if part.declared.unsuited:
            model = subject.undefended()
            try:
                reason = part.instance.unsuited(model, subject.test.shape)  # type: ignore[attr-defined]
            except PLUGIN_ERRORS as error:
                reason = f"its `unsuited` raised {one_line(error)}"
            if reason:
                return str(reason).rstrip(".")
    return None
