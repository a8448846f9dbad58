"""Our unaided attacks beside a hand-made one on each detector: python -m benchmarks.evasion --help"""

import time
from collections.abc import Sequence
from itertools import product

import torch

from attacks import losses
from attacks.base import Threat
from bench.execution import restore
from bench.machine import devices
from bench.models.defended import DefendedModel
from benchmarks.by_hand import verify_and_summarise
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest, records_of, threat_of
from benchmarks.detectors import DETECTOR_LOSSES, DetectorLoss
from benchmarks.held_out_detectors import HELD_OUT_LOSSES
from benchmarks.published_attacks import wrong_classes

LOSSES = DETECTOR_LOSSES | HELD_OUT_LOSSES


def robust_under_tailored_attack(
    defended: DefendedModel,
    detector_loss: DetectorLoss,
    threat: Threat,
    steps: int = 100,
    max_targets: int = 5,
    weights: Sequence[float] = (1, 5),
) -> int:
    """How many images a detector keeps under targeted PGD that knows its formula, to compare our own attacks with.

    Each run pushes the base model to a target class, and the detector's loss below zero. Each of the two terms stops
    counting once it is met by a margin of 1. Every run attacks only the images that are still robust.

    Args:
        defended: The fitted detector on its base model. It decides which images are broken.
        detector_loss: The detector's formula in differentiable form.
        threat: The norm and eps.
        steps: The number of steps in each run. Their size fades from eps / 3 to 0.
        max_targets: How many of each image's likeliest wrong classes are tried.
        weights: The weights of the detector's term in the loss. Each target class gets one run with each weight.
    """
    model_and_data = defended.model_and_data
    base = model_and_data.undefended()
    deployed = defended.judged_target()  # the model with its detector, as the harness scores attacks on it
    images, labels = model_and_data.batch(slice(model_and_data.n))
    # At first, the clean images that are accepted and classified correctly.
    is_robust = deployed.criterion.predictions(deployed(images)) == labels
    with torch.no_grad():
        ranked_classes = wrong_classes(base(images), labels)
    target_ranks = range(min(max_targets, ranked_classes.shape[1]))
    for rank, weight in product(target_ranks, weights):
        indices = is_robust.nonzero().flatten()
        perturbed = images[indices]
        for step in range(steps):
            if not len(indices):
                break
            perturbed = perturbed.detach().requires_grad_()
            targets = ranked_classes[indices, rank]
            # `margin` is the best other logit less the target's, so it is below zero once the target wins.
            class_term = (losses.margin(base(perturbed), targets) + 1).relu()
            detector_term = (detector_loss(base, defended.state, perturbed, targets) + 1).relu()
            (gradient,) = torch.autograd.grad(-(class_term + weight * detector_term).sum(), perturbed)
            step_size = threat.eps * (1 - step / steps) / 3
            perturbed = threat.project(
                perturbed.detach() + step_size * threat.steepest(gradient, perturbed), images[indices]
            )
            # An image is broken only if the detector accepts it in a wrong class.
            still_robust = ~deployed.broken(deployed(perturbed), labels[indices])
            is_robust[indices] = still_robust
            indices = indices[still_robust]
            perturbed = perturbed[still_robust]
    return int(is_robust.sum())


def short_name(source: str) -> str:
    """A detector's name as tables show it and users type it: "Spectrum" for "benchmarks.detectors:Spectrum"."""
    return source.split(":")[-1]


def compare_on(contest: Contest, source: str) -> str:
    """Tests whether our automatic attacks evade the detector `source` as well as an attack written for it does.

    Returns a table's line: the undefended model's robust images, the clean images that the detector refuses, and the
    images that it keeps under our attack `fast`, under all of ours ("worst"), and under the hand-made one. Then come
    the run's seconds, whether its stored examples pass a second check, and its conclusion.
    """
    started = time.perf_counter()
    run = contest.finished(defenses=source, attacks="fast,transfer")
    seconds = time.perf_counter() - started
    # For comparison, the harness adds a third model, which refuses as many images by low confidence alone.
    undefended, detector, _confidence_control = records_of(run)
    # The run's plan lists the same three. From its entry we rebuild the fitted detector, to attack it by hand.
    (plan,) = run.plans
    _, detector_row, _ = plan.rows
    defended = restore.defended_model(run, 0, plan, detector_row)
    by_hand = robust_under_tailored_attack(defended, LOSSES[source], threat_of(run))
    verification, conclusion = verify_and_summarise(run, detector)
    correct = detector["correct"]
    return (
        f"{short_name(source):12}{undefended['correct']['worst']:5}{detector['refused']:8}{correct['fast']:5}"
        f"{correct['worst']:5}{by_hand:8}{seconds:8.0f}  {verification}, {conclusion}"
    )


def main() -> None:
    """Tests our automatic attacks on detectors, against an attack that was written by hand for each.

    A detector's line counts the robust images without it ("none"), the clean ones that it refuses, and the robust ones
    under our attack `fast`, under all of ours, and under the hand-made one. Then come the run's seconds, whether its
    stored examples pass a second check, and its conclusion.
    """
    parser = parser_with_run_options(__doc__, ("models", "data", "eps", "norm", "device"))
    parser.add_argument("names", nargs="*", help="squeeze, mahalanobis or a detector's class; default: all")
    flags = vars(parser.parse_args())
    names = flags.pop("names")
    contest = Contest(flags)  # runs the harness with these options
    devices.keep_freed_memory()  # speeds up passes on the CPU
    print(f"{'':12} none refused fast ours by hand seconds  verify, verdict")
    for source in LOSSES:
        if not names or short_name(source) in names:
            print(compare_on(contest, source), flush=True)


if __name__ == "__main__":
    main()
