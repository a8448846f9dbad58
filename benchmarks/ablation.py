"""Takes each part of the audit out in turn, and counts the images that it alone decides: python -m benchmarks.ablation

Each defence is first run with every part. It is then run again without each part that broke an image, or without each
learned Jacobian that was built, since taking out any other part would leave the same examples.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.audit.adaptive import ADAPTIVE_ATTACKS, AdaptiveAttack, ExactWayBack
from attacks.audit.feature_matching import FeatureMatching
from attacks.audit.gates import Gate
from attacks.audit.rays import RayS
from attacks.base import Context
from attacks.evasion import search
from attacks.surrogates.jacobians import bank, dense, traced
from attacks.target import Target
from bench.machine import devices
from bench.results import reading
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest

Removal = Callable[[], AbstractContextManager[object]]

LEARNED_JACOBIANS = {
    "the bank of Jacobians": (bank.MatrixBank, "learn"),
    "the local Jacobian": (bank, "learn_local_matrices"),
    "the dense Jacobian": (dense.DenseJacobian, "learn"),
    "the traced Jacobian": (traced.TracedJacobian, "learn"),
}
"""By its title, the function that learns each, as its owner and its name there."""


def removals() -> dict[str, Removal]:
    """By each part's title, a context in which runs go without it."""
    parts: dict[str, Removal] = {}
    for attack in (*ADAPTIVE_ATTACKS, ExactWayBack()):
        parts[attack.title] = partial(_without_surrogate, type(attack))
    for kind in (FeatureMatching, Gate, RayS):
        parts[kind.title] = partial(mock.patch.object, kind, "run", _skipped)
    for title, (owner, name) in LEARNED_JACOBIANS.items():
        parts[title] = partial(mock.patch.object, owner, name, return_value=None)
    for loss in search.DETECTOR_LOSSES:
        others = tuple(other for other in search.DETECTOR_LOSSES if other is not loss)
        parts[loss.title] = partial(mock.patch.object, search, "DETECTOR_LOSSES", others)
    return parts


def _without_surrogate(kind: type[AdaptiveAttack]) -> AbstractContextManager[object]:
    """A context in which the adaptive attack `kind`, but no subclass of it, suits no defence."""
    build = kind.build_surrogate

    def build_for_others(attack: AdaptiveAttack, *arguments: Any) -> Any:
        """No surrogate for `kind` itself."""
        return None if type(attack) is kind else build(attack, *arguments)

    return mock.patch.object(kind, "build_surrogate", build_for_others)


def _skipped(attack: object, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
    """What an attack that doesn't apply returns."""
    context.findings["applied"] = False
    return images


@contextmanager
def noting_parts_at_work() -> Iterator[set[str]]:
    """Yields a set that fills with the title of each part that breaks an image, and of each learned Jacobian."""
    titles = set[str]()

    def note_attack(found: Tensor, attack: Any, model: Target, images: Tensor, labels: Tensor, context: Any) -> None:
        """Notes an attack if any of its candidates fools the model."""
        with torch.random.fork_rng():
            stack = found.view(-1, *images.shape)
            if any(model.fooled(model(points), labels).any() for points in stack if not points.equal(images)):
                titles.add(attack.title)

    def note_losses(breaks: dict[Any, int], *arguments: object) -> None:
        """Notes each detector loss that has broken an image."""
        titles.update(loss.title for loss, count in breaks.items() if count)

    def note_if_built(title: str, built: object, *arguments: object) -> None:
        """Notes a part that returns None where it doesn't apply."""
        if built is not None:
            titles.add(title)

    with ExitStack() as spies:
        for kind in (AdaptiveAttack, FeatureMatching, Gate, RayS):
            spies.enter_context(_spying(kind, "run", note_attack))
        spies.enter_context(_spying(search.Evasion, "try_losses", note_losses))
        spies.enter_context(_spying(ExactWayBack, "build_surrogate", partial(note_if_built, ExactWayBack.title)))
        for title, (owner, name) in LEARNED_JACOBIANS.items():
            spies.enter_context(_spying(owner, name, partial(note_if_built, title)))
        yield titles


def _spying(owner: object, name: str, note: Callable[..., None]) -> AbstractContextManager[object]:
    """A context in which `note` gets the result and the positional arguments of each call of a function."""
    function = getattr(owner, name)

    def spy(*arguments: Any, **keywords: Any) -> Any:
        """The function's result."""
        result = function(*arguments, **keywords)
        note(result, *arguments)
        return result

    return mock.patch.object(owner, name, spy)


def worst_case(contest: Contest, defense: str) -> NDArray[np.float64]:
    """For each image, whether a defence keeps it under `fast,transfer` and the audit, or in what share of its draws."""
    run = contest.finished(defenses=defense, attacks="fast,transfer", timing=False)
    _, defended, *_ = reading.load(run.store, run.manifest)
    return np.asarray(defended.scores["worst"], float)


def main() -> None:
    """Prints, for each defence, how many images come back without each part, and then the totals of every part."""
    parser = parser_with_run_options(__doc__, ("models", "dataset", "data", "eps", "norm", "device"), default_n=100)
    parser.add_argument("defenses", nargs="+", help="as `run` takes them")
    parser.add_argument("--kept", default="", help="a comma list of the titles of parts that aren't taken out")
    flags = vars(parser.parse_args())
    kept = set(flags.pop("kept").split(","))
    defenses = flags.pop("defenses")
    contest = Contest(flags)
    devices.keep_freed_memory()
    parts = removals()
    decided: dict[str, dict[str, int]] = {title: {} for title in parts}
    for defense in defenses:
        with noting_parts_at_work() as at_work:
            with_all = worst_case(contest, defense)
        print(f"{defense} keeps {with_all.sum():.4g}", flush=True)
        for title in sorted(at_work - kept):
            with parts[title]():
                without = worst_case(contest, defense)
            # A random defence's image counts if it is right in half of its draws more.
            decided[title][defense] = int((without - with_all >= 0.5).sum())
            print(f"  without {title}: {without.sum():.4g}, and {decided[title][defense]} come back", flush=True)
    for title, by_defense in decided.items():
        where = ", ".join(f"{defense} ({count})" for defense, count in by_defense.items() if count)
        print(f"{title}: at work on {len(by_defense)}, decides {sum(by_defense.values())}. {where}")


if __name__ == "__main__":
    main()
