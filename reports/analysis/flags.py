"""Reasons to distrust a result's figures, each explained in a line."""

import numpy as np

from reports.analysis import statistics
from reports.constants import BASELINE, NO_PREDICTION, Approach, Mask
from reports.result import Result

EXPLANATIONS = {
    "transfer-beats-direct": "Examples made for the undefended model broke images that direct attacks missed.",
    "square-beats-gradients": "A gradient-free attack, such as Square, broke images that the gradient attacks missed.",
    "no-gradients": "Input gradients are zero or missing, so gradient attacks miss adversarial examples.",
    "non-finite-gradients": "Input gradients are NaN or infinite, so gradient attacks miss adversarial examples.",
    "saturated-loss": "The logits are so large that the cross-entropy has no gradient, which blinds APGD-CE and PGD.",
    "misleading-gradients": "The gradient doesn't predict the effect of a tiny step, so gradient attacks are weakened.",
    "masked-gradients": "A mask, a top-k or rounding inside it blocks gradients, so our attacks pass them through.",
    "probabilities": "The outputs are probabilities, not logits, which weakens the standard attacks' losses.",
    "non-finite-logits": "Some logits are NaN or infinite, which counts as wrong. To refuse inputs, declare `rejects`.",
    "randomized": "The output is random, so it gets attacks with EOT, and its figures are expected accuracies.",
    "batch-dependent": "An image's output depends on the rest of its batch, so the figures depend on the batch size.",
    "stateful": "Its answers depend on earlier calls. It meets the test images in order, and forgets each attack.",
    "tied-logits": "On some clean images the top logits are equal. The lowest class then wins, and may count as right.",
    "near-chance": "Clean accuracy is near chance: check the model's weights and the labels.",
    "far-from-published": "Clean accuracy is far from the published figure: check the checkpoint and the data.",
    "no-effect": "On clean, attacked and random images it gave the undefended model's logits: it changes nothing.",
    "keeps-every-direction": "Its k is so large that it keeps every direction of the features. Try k=20.",
    "few-classes": "With under 4 classes, DLR stages use the margin loss, so this isn't standard AutoAttack.",
    "invalid-examples": "An attack returned images outside [0, 1] or the eps ball; they were ignored.",
    "reduced-precision": "Attacks searched in TF32 or bf16, so this isn't the standard protocol; float32 judged.",
    "named-attacks-only": "--no-audit left out the attacks that this row's other flags call for: it may overstate.",
    "attack-replaced": "An adaptive attack that you named doesn't apply to this row, so PGD or Square ran instead.",
    "earlier-method": "An earlier release measured this row in a way that can mislead. `run` it again.",
    "audit-error": "One of the audit's attacks raised an error, so the worst case may overstate.",
    "false-certificate": "Attacks broke more of its certified images than its confidence allows: the proof is wrong.",
    "unfinished": "The run hasn't finished, so the worst case may still fall. The same command resumes it.",
}
"""Every flag, in the order in which reports list them."""

_OF_GRADIENTS = {
    "transfer-beats-direct",
    "square-beats-gradients",
    "no-gradients",
    "non-finite-gradients",
    "saturated-loss",
    "misleading-gradients",
    "masked-gradients",
    "probabilities",
}
# For the flags whose explanations don't say what to do.
_ADVICE = {
    "batch-dependent": "Report the batch size with them.",
    "stateful": "Report the batch size and the images' order with its figures.",
    "tied-logits": "If you deploy another rule, put it into the defence.",
    "no-effect": "Check its parameters.",
    "few-classes": "Say so when you report it.",
    "invalid-examples": "Correct that attack.",
    "reduced-precision": "Say so when you report it.",
    "named-attacks-only": "Run it again with the audit.",
    "attack-replaced": "Say so when you report that attack's column.",
    "audit-error": "Correct the cause, and `--redo` the defence.",
    "false-certificate": "Correct it.",
}


def warnings(flags: list[str]) -> dict[str, str]:
    """Those of a row's `flags` that call for action, each with what was seen and what to do.

    The signs of poor gradients all call for the same, so they are one warning under their joined names. Being random
    calls for nothing.
    """
    found = {}
    if signs := [flag for flag in flags if flag in _OF_GRADIENTS]:
        conclusion = "That is a sign of gradient masking, so quote its worst case, and none of the other columns."
        found[", ".join(signs)] = " ".join([*(EXPLANATIONS[sign] for sign in signs), conclusion])
    for flag in flags:
        if flag not in (*_OF_GRADIENTS, "randomized"):
            found[flag] = f"{EXPLANATIONS[flag]} {_ADVICE.get(flag, '')}".rstrip()
    return found


def of_result(result: Result, undefended: Result, min_share: float = 0.002) -> list[str]:
    """The names of all the warnings (flags) that reports show beside a result, such as signs of masked gradients.

    Some were raised while it ran, and the rest follow from its figures, so `accuracy.counts` must be filled in first.

    Args:
        result: The result to flag.
        undefended: The undefended model's result under the same seed.
        min_share: The share of the images above which tied logits are flagged.
    """
    setup = result.setup
    accuracy = result.accuracy
    is_attacked = len(accuracy.predictions) > 1  # one entry is the clean predictions
    took_majority = accuracy.draws > 1 and not accuracy.is_expected
    applies = {
        "transfer-beats-direct": setup.defense != BASELINE and _transfer_beats_direct(result, undefended),
        "square-beats-gradients": queries_beat_gradients(result),
        "non-finite-logits": any((classes == NO_PREDICTION).any() for classes in accuracy.predictions.values()),
        "tied-logits": (accuracy.ties or 0) > min_share * setup.n,
        # TF32 is no cause for a warning where the AutoAttack library would use it too (`standard_precision`).
        "reduced-precision": setup.precision != "float32" and not setup.standard_precision and is_attacked,
        "audit-error": bool(result.audit.errors),
        # A fault in the undefended model's images or set-up is one in all its defences'.
        "earlier-method": took_majority or "earlier-method" in undefended.observed_flags,
        "unfinished": bool(result.pending or setup.planned_n),  # `planned_n` is set if only some images are shown
    }
    if "clean" in accuracy.counts:
        clean = accuracy.counts["clean"]
        # Images that a detector refused are left out, so that a strict one isn't taken for guessing.
        accepted = round(setup.n - (accuracy.refused or 0))
        applies["near-chance"] = near_chance(clean, accepted, setup.classes)
        if accuracy.published:  # the RFI paper's percentages, if it has this model and defence
            applies["far-from-published"] = far_from_published(clean, setup.n, accuracy.published["clean"])
    raised = {*result.observed_flags, *(flag for flag, is_raised in applies.items() if is_raised)}
    return [flag for flag in EXPLANATIONS if flag in raised]  # in the order of the table that explains each flag


def queries_beat_gradients(result: Result, min_share: float = 0.002) -> bool:
    """Whether a gradient-free attack broke over `min_share` of the images that every gradient attack had left.

    That is a sign of masked gradients. The share is the AutoAttack library's own for its warning about Square.
    """
    return bool(_broken_only_by("queries", result).sum() > min_share * result.setup.n)


def near_chance(correct: float, n: int, classes: int, min_images: int = 20, margin: float = 0.15) -> bool:
    """Whether an accuracy of `correct` in `n` images is close to guessing, and not significantly above that.

    The user is then warned, as the labels or the input's normalisation are probably wrong.

    Args:
        correct: How many images are classified correctly.
        n: How many images there are.
        classes: How many classes there are to guess from.
        min_images: With fewer images than this, the answer is no.
        margin: How far above chance is still close, as a share of the way from chance to 100%.
    """
    if n < min_images:
        return False
    chance = 1 / classes
    is_close = correct / n < chance + margin * (1 - chance)
    lowest_plausible, _ = statistics.wilson(correct, n, alpha=1e-3)
    return is_close and lowest_plausible <= chance


def far_from_published(correct: float, n: int, percent: float) -> bool:
    """Whether an accuracy of `correct` in `n` images is so far from the published `percent` as to suggest a mistake.

    That is so if `percent` lies over one percentage point outside the 99.9% interval. The user is then warned to check
    the checkpoint and the data.
    """
    low, high = statistics.wilson(correct, n, alpha=1e-3)
    return not low - 0.01 <= percent / 100 <= high + 0.01


def _broken_only_by(approach: Approach, result: Result) -> Mask:
    """The images that resisted every attack on the defence's own gradients, but fell to "queries" or "transfer".

    `approach` says which of the two. Many such images are a sign of masked gradients. There are none unless both kinds
    of attack ran.
    """
    no_images = np.zeros(result.setup.n, bool)
    clean = result.correct.get("clean")
    if clean is None:
        return no_images
    robust_to_gradients = []
    broken_by_approach = []
    for attack, stages in result.accuracy.stages.items():
        robust_before = clean
        for stage, robust_after in stages.items():
            stage_approach = result.accuracy.approaches[attack][stage]
            if stage_approach == "gradients":
                robust_to_gradients.append(robust_after)
            if stage_approach == approach:
                broken_by_approach.append(robust_before & ~robust_after)
            robust_before = robust_after
    if not robust_to_gradients or not broken_by_approach:
        return no_images
    images: Mask = np.logical_and.reduce(robust_to_gradients) & np.logical_or.reduce(broken_by_approach)
    return images


def _transfer_beats_direct(result: Result, undefended: Result) -> bool:
    """Whether transfer examples break clearly more images than direct attacks do, a sign of masked gradients.

    Transfer beats a weak attack on any model, so only an excess over what it gains on the undefended model counts.
    """
    with_defense = _broken_only_by("transfer", result)
    without_defense = _broken_only_by("transfer", undefended)
    more = int((with_defense & ~without_defense).sum())
    fewer = int((without_defense & ~with_defense).sum())
    # Clearly more is an excess of at least 2 images and 0.5% of all, and by 3 to 1.
    return more - fewer >= max(2, 0.005 * result.setup.n) and more >= 3 * fewer
