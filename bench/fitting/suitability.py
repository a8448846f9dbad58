"""Whether a defence applies to a model and its data."""

from attacks.faults import one_line
from bench.config.defense_plugin import DefensePlugin
from bench.errors import PLUGIN_ERRORS
from bench.models.model_and_data import ModelAndData


def why_unsuited(plugin: DefensePlugin, model_and_data: ModelAndData) -> str | None:
    """Why a defence can't be applied to this model and data, as a clause for a message. None if it can."""
    if plugin.declared.requires("head") and model_and_data.head.path is None:
        return f"it needs a last linear layer, but {model_and_data.head.problem}"
    if plugin.declared.requires("train") and model_and_data.train is None:
        return "it needs a training split, and there is none"
    # Each defence of a stack, or else the single one, may object by its own `unsuited` method.
    for part in plugin.parts or [plugin]:
        if reason := _own_objection(part, model_and_data):
            return reason.rstrip(".")
    return None


def _own_objection(plugin: DefensePlugin, model_and_data: ModelAndData) -> str | None:
    """Why a defence says, by its optional `unsuited` method, that it can't apply to this model. None if it can.

    An error in that method counts as a reason too.
    """
    if not plugin.declared.unsuited:
        return None
    model = model_and_data.undefended()
    try:
        reason = plugin.instance.unsuited(model, model_and_data.test.shape)  # type: ignore[attr-defined]
    except PLUGIN_ERRORS as error:
        return f"its `unsuited` raised {one_line(error)}"
    return str(reason) if reason else None
