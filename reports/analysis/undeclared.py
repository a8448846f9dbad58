"""For a row that doesn't say what its attacks rely on, a built-in stage's name tells."""

from reports.rows import Approach, Row

GRADIENT_STAGES = {"apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "pgd", "fast"}
APPROACHES: dict[str, Approach] = dict.fromkeys(GRADIENT_STAGES, "gradients")
APPROACHES |= {"square": "queries", "transfer": "transfer"}
MIN_CLASSES = {"apgd-dlr": 4, "apgd-t": 4}


def approaches(row: Row) -> dict[str, dict[str, Approach | None]]:
    return {attack: {stage: APPROACHES.get(stage) for stage in stages} for attack, stages in row.stages.items()}


def had_too_few_classes(row: Row) -> bool:
    return any(row.classes < MIN_CLASSES.get(stage, 0) for stages in row.stages.values() for stage in stages)
