"""Rows from a store of format 1 don't say what their attacks relied on. There, a built-in stage's name tells."""

from reports.rows import Approach, Row

GRADIENT_STAGES = {"apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "pgd", "fast"}
_BY_NAME: dict[str, Approach] = dict.fromkeys(GRADIENT_STAGES, "gradients")
_BY_NAME |= {"square": "queries", "transfer": "transfer"}
_DLR_STAGES = {"apgd-dlr", "apgd-t"}


def approaches(row: Row) -> dict[str, dict[str, Approach | None]]:
    return {attack: {stage: _BY_NAME.get(stage) for stage in stages} for attack, stages in row.stages.items()}


def had_too_few_classes(row: Row) -> bool:
    return row.classes < 4 and any(stage in _DLR_STAGES for stages in row.stages.values() for stage in stages)
