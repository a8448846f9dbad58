"""Reasons to distrust a row's figures, each explained in a line."""

import numpy as np
from numpy.typing import NDArray

from reports.analysis import account, statistics, undeclared
from reports.analysis.undeclared import GRADIENT_STAGES as GRADIENT_STAGES
from reports.rows import BASELINE, NO_PREDICTION, Approach, Mask, Row

EXPLANATIONS = {
    "transfer-beats-direct": "Examples made for the undefended model beat direct attacks: trust the worst case.",
    "square-beats-gradients": "A gradient-free attack, such as Square, broke images that the gradient attacks missed.",
    "no-gradients": "Input gradients are zero or missing, so gradient attacks fail for no good reason.",
    "non-finite-gradients": "Input gradients are NaN or infinite, so gradient attacks fail for no good reason.",
    "saturated-loss": "The logits are so large that the cross-entropy has no gradient, which blinds APGD-CE and PGD.",
    "misleading-gradients": "The gradient doesn't predict the effect of a tiny step, so gradient attacks are weakened.",
    "probabilities": "The outputs are probabilities, not logits, which weakens the standard attacks' losses.",
    "non-finite-logits": "Some logits are NaN or infinite, which counts as wrong. To refuse inputs, declare `rejects`.",
    "cannot-refuse": "Its last column stays within [0, 1], below the logits. It refuses only where it is the largest.",
    "randomized": "The output is random: it needs attacks with EOT, and is judged by the majority of several draws.",
    "batch-dependent": "An image's output depends on the rest of its batch, so the figures depend on the batch size.",
    "stateful": "Its answers depend on earlier calls. It meets the test images in order, and forgets each attack.",
    "leaking-state": "It keeps state in a global or a file, so the attacks' queries taught it: distrust every figure.",
    "unguided-poison": "No gradient links a batch's images, so only fixed poisons were tried: it may overstate.",
    "train-mode": "Dropout or BatchNorm runs in train mode: eval() misses F.dropout, and layers in lists or closures.",
    "skewed-sample": "These first images' classes are far from the whole set's. If it is sorted by class, shuffle it.",
    "tied-logits": "On some clean images the top logits are equal. The lowest class then wins, and may count as right.",
    "near-chance": "Clean accuracy is near chance: check the labels, and whether the model expects normalised input.",
    "expects-normalised-input": "The model does far better on normalised images: put the normalisation inside it.",
    "far-from-published": "Clean accuracy is far from the published figure: check the checkpoint and the data.",
    "no-effect": "On clean, attacked and random images it gave the undefended model's logits: it changes nothing.",
    "keeps-every-direction": "Its k is so large that it keeps every direction of the features. Try k=20.",
    "few-classes": "With under 4 classes, DLR stages use the margin loss, so this isn't standard AutoAttack.",
    "invalid-examples": "An attack returned images outside [0, 1] or the eps ball; they were ignored.",
    "reduced-precision": "Attacks searched in TF32 or bf16, so this isn't the standard protocol; float32 judged.",
    "still-finding": "New starts were still gaining when the search ended, so it may overstate: add autoattack.",
    "named-attacks-only": "--no-audit left out the attacks that this row's other flags call for: it may overstate.",
    "lucky-draws": "Release 0.1 judged this random defence, and let luck break images. `--redo` it for a fair count.",
    "noisy-timing": "The machine was too busy to time this row, so distrust its cost. The next run times it again.",
    "audit-error": "A piece of the audit raised an error, so the worst case may overstate.",
    "false-certificate": "Attacks broke more of its certified images than its confidence allows: the proof is wrong.",
    "loose-curve": "Other attacks broke images that the curve's search missed, so it holds only at the run's own eps.",
    "unfinished": "The run hasn't finished, so the worst case may still fall. The same command resumes it.",
}
# The AutoAttack library's own threshold for its warning about Square.
SQUARE_SHARE = 0.002
TIED_SHARE = 0.002
# The share of a sample that would have to change class, below which nobody needs to be told.
MIN_SKEW = 0.1
RANDOM_SAMPLES = 999


def near_chance(correct: int, n: int, classes: int) -> bool:
    """Close to chance, and not shown to be above it."""
    chance = 1 / classes
    return n >= 20 and correct / n < chance + 0.15 * (1 - chance) and statistics.wilson(correct, n, 1e-3)[0] <= chance


def far_from_published(correct: int, n: int, percent: float) -> bool:
    """By a point more than sampling could explain."""
    low, high = statistics.wilson(correct, n, 1e-3)
    return not low - 0.01 <= percent / 100 <= high + 0.01


def is_skewed(labels: NDArray[np.int64], n: int) -> bool:
    """Whether the classes of the first n are far from those of all, and further than in any of many random samples."""
    _, classes, whole = np.unique(labels, return_inverse=True, return_counts=True)
    seen = np.bincount(classes[:n], minlength=len(whole))
    expected = whole * n / len(labels)
    if np.abs(seen - expected).sum() / 2 <= MIN_SKEW * n:
        return False
    drawn = np.random.default_rng(0).multivariate_hypergeometric(whole, n, RANDOM_SAMPLES)
    ours, *others = ((np.vstack([seen, drawn]) - expected) ** 2 / expected).sum(1)
    return bool(ours > max(others) + 1e-6)


def of_row(row: Row, base: Row, published: dict[str, float] | None) -> list[str]:
    clean = int(row.correct["clean"].sum()) if "clean" in row.predictions else None
    found = {
        "transfer-beats-direct": row.defense != BASELINE and _transfer_wins(row, base),
        "square-beats-gradients": _only_by(row, "queries").sum() > SQUARE_SHARE * row.n,
        "non-finite-logits": any((predictions == NO_PREDICTION).any() for predictions in row.predictions.values()),
        "skewed-sample": "skewed-sample" in base.flags,
        "tied-logits": (row.ties or 0) > TIED_SHARE * row.n,
        "near-chance": clean is not None and near_chance(clean, row.n - (row.refused or 0), row.classes),
        "far-from-published": clean is not None and published and far_from_published(clean, row.n, published["clean"]),
        "few-classes": row.approaches is None and undeclared.had_too_few_classes(row),
        "reduced-precision": row.precision != "float32" and not row.standard_precision and len(row.predictions) > 1,
        "noisy-timing": row.timing and row.timing.get("noisy"),
        "audit-error": row.audit and row.audit.errors,
        "unfinished": row.pending or row.planned_n,
    }
    # The audit's runs, which went on until they broke nothing, have settled that doubt.
    settled = {"still-finding"} if _has_converged(row) else set()
    return [name for name in EXPLANATIONS if (name in row.flags or found.get(name)) and name not in settled]


def _has_converged(row: Row) -> bool:
    is_tested = row.audit and row.audit.checks and row.audit.checks.get("goes_on")
    return bool(is_tested) and "worst" in row.correct and account.doubt(row) is None


def _only_by(row: Row, approach: Approach) -> Mask:
    """The images that resisted every attack on the defence's own gradients, and fell at a stage with `approach`."""
    clean = row.correct.get("clean")
    if clean is None:
        return np.zeros(row.n, bool)
    approaches = undeclared.approaches(row) if row.approaches is None else row.approaches
    resisted = []
    fallen = []
    for attack, stages in row.stages.items():
        before = clean
        for stage, standing in stages.items():
            if approaches[attack][stage] == "gradients":
                resisted.append(standing)
            if approaches[attack][stage] == approach:
                fallen.append(before & ~standing)
            before = standing
    if not resisted or not fallen:
        return np.zeros(row.n, bool)
    only: Mask = np.logical_and.reduce(resisted) & np.logical_or.reduce(fallen)
    return only


def _transfer_wins(row: Row, base: Row) -> bool:
    # Transfer beats a weak attack on any model, so only an excess over the undefended row counts.
    here = _only_by(row, "transfer")
    anyway = _only_by(base, "transfer")
    more = int((here & ~anyway).sum())
    fewer = int((anyway & ~here).sum())
    return more - fewer >= max(2, 0.005 * row.n) and more >= 3 * fewer
