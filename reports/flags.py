"""Reasons to distrust a row's figures, each explained in a line."""

import numpy as np

from reports import statistics
from reports.rows import BASELINE, Mask, Row

EXPLANATIONS = {
    "transfer-beats-direct": "Examples made for the undefended model beat direct attacks: trust the worst case.",
    "square-beats-gradients": "The gradient-free Square attack broke images that the gradient attacks missed.",
    "no-gradients": "Input gradients are zero or missing, so gradient attacks fail for no good reason.",
    "non-finite-gradients": "Input gradients are NaN or infinite, so gradient attacks fail for no good reason.",
    "saturated-loss": "The logits are so large that the cross-entropy has no gradient, which blinds APGD-CE and PGD.",
    "misleading-gradients": "The gradient doesn't predict the effect of a tiny step, so gradient attacks are weakened.",
    "probabilities": "The outputs are probabilities, not logits, which weakens the standard attacks' losses.",
    "non-finite-logits": "Some logits are NaN or infinite; those predictions count as wrong.",
    "randomized": "The output is random: it is attacked with EOT, and judged by the majority of several draws.",
    "batch-dependent": "An image's output depends on the rest of its batch, so the figures depend on the batch size.",
    "near-chance": "Clean accuracy is near chance: check the labels, and whether the model expects normalised input.",
    "expects-normalised-input": "The model does far better on normalised images: put the normalisation inside it.",
    "far-from-published": "Clean accuracy is far from the published figure: check the checkpoint and the data.",
    "few-classes": "With under 4 classes, DLR stages use the margin loss, so this isn't standard AutoAttack.",
    "invalid-examples": "An attack returned images outside [0, 1] or the eps ball; they were ignored.",
    "reduced-precision": "Attacks searched in TF32 or bf16, so this isn't the standard protocol; float32 judged.",
}
GRADIENT_STAGES = {"apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "pgd", "fast"}
# The AutoAttack library's own threshold for its warning about Square.
SQUARE_SHARE = 0.002


def near_chance(correct: int, n: int, classes: int) -> bool:
    """Close to chance, and not shown to be above it."""
    chance = 1 / classes
    return n >= 20 and correct / n < chance + 0.15 * (1 - chance) and statistics.wilson(correct, n, 1e-3)[0] <= chance


def far_from_published(correct: int, n: int, percent: float) -> bool:
    """By a point more than sampling could explain."""
    low, high = statistics.wilson(correct, n, 1e-3)
    return not low - 0.01 <= percent / 100 <= high + 0.01


def of_row(row: Row, base: Row, published: dict[str, float] | None) -> list[str]:
    clean = int(row.correct["clean"].sum()) if "clean" in row.predictions else None
    stages = [stage for stages in row.stages.values() for stage in stages]
    found = {
        "transfer-beats-direct": row.defense != BASELINE and _transfer_wins(row, base),
        "square-beats-gradients": _only_by(row, "square").sum() > SQUARE_SHARE * row.n,
        "non-finite-logits": any((predictions < 0).any() for predictions in row.predictions.values()),
        "near-chance": clean is not None and near_chance(clean, row.n, row.classes),
        "far-from-published": clean is not None and published and far_from_published(clean, row.n, published["clean"]),
        "few-classes": row.classes < 4 and ("apgd-dlr" in stages or "apgd-t" in stages),
        "reduced-precision": row.precision != "float32" and len(row.predictions) > 1,
    }
    return [name for name in EXPLANATIONS if name in row.flags or found.get(name)]


def _only_by(row: Row, stage: str) -> Mask:
    """The images that resisted every gradient attack, and fell at `stage`."""
    direct = [mask for stages in row.stages.values() for name, mask in stages.items() if name in GRADIENT_STAGES]
    fallen = []
    for stages in row.stages.values():
        before = row.correct["clean"]
        for name, mask in stages.items():
            fallen += [before & ~mask] * (name == stage)
            before = mask
    if not direct or not fallen:
        return np.zeros(row.n, bool)
    only: Mask = np.logical_and.reduce(direct) & np.logical_or.reduce(fallen)
    return only


def _transfer_wins(row: Row, base: Row) -> bool:
    # Transfer beats a weak attack on any model, so only an excess over the undefended row counts.
    here, anyway = _only_by(row, "transfer"), _only_by(base, "transfer")
    more, fewer = int((here & ~anyway).sum()), int((anyway & ~here).sum())
    return more - fewer >= max(2, 0.005 * row.n) and more >= 3 * fewer
