"""Counts a result's correct images: in all, by stage, by class and by draw. Reports' accuracies come from here."""

from dataclasses import dataclass

import numpy as np

from reports.analysis import statistics
from reports.constants import DRAWS
from reports.result import Result


def by_column(result: Result) -> dict[str, int]:
    """How many images are correct when "clean", under each finished attack, and under all at once ("worst").

    The accuracies in reports are made from these counts.
    """
    return {column: int(mask.sum()) for column, mask in result.correct.items()}


def intervals(result: Result) -> dict[str, tuple[float, float]]:
    """The 95% Wilson interval of each of a result's accuracies, between 0 and 1, for the JSON and the CSV."""
    return {column: statistics.wilson(count, result.setup.n) for column, count in result.accuracy.counts.items()}


def by_stage(result: Result) -> dict[str, dict[str, int]]:
    """For each attack with several stages, such as AutoAttack, how many images are still correct after each.

    The JSON lists these, to show which stage did the damage.
    """
    return {
        attack: {stage: int(mask.sum()) for stage, mask in stages.items()}
        for attack, stages in result.accuracy.stages.items()
        if len(stages) > 1
    }


def percent_by_corruption(result: Result) -> dict[str, float]:
    """The accuracy in percent under each image corruption, such as fog, averaged over its severities for reports."""
    corrupted = result.further.corrupted or {}
    return {name: 100 * sum(counts.values()) / len(counts) / result.setup.n for name, counts in corrupted.items()}


@dataclass(frozen=True)
class DrawCounts:
    """How many images a random defence gets right, counted in three ways. The fields are JSON's keys."""

    mean: float
    """On average over the draws."""
    majority: int
    """In most of the draws. Tables and verdicts use this count."""
    worst: int
    """In every draw."""


def by_draw(result: Result) -> dict[str, DrawCounts]:
    """For a random defence, how many images are correct on average, by majority, and in all repeated predictions.

    Reports give all three, to show how much the figure owes to the way of counting. They are there for "clean" and for
    "worst", where each image counts under the attack that left the fewest of its `DRAWS` predictions correct. It is
    empty for a defence that isn't random.
    """
    votes = result.accuracy.votes  # for "clean" and by attack, how many of each image's predictions were correct
    # With an attack's votes missing, the counts would leave that attack out.
    if not votes or not votes.keys() >= result.accuracy.predictions.keys():
        return {}
    correct = result.correct
    correct_draws = {"clean": votes["clean"]} if "clean" in votes else {}
    if "worst" in correct:
        correct_draws["worst"] = np.minimum.reduce(list(votes.values()))
    return {
        column: DrawCounts(
            mean=float(draws.sum() / DRAWS), majority=int(correct[column].sum()), worst=int((draws == DRAWS).sum())
        )
        for column, draws in correct_draws.items()
    }


@dataclass(frozen=True)
class ClassCounts:
    """How many images of one class there are, and how many are correct. The fields are JSON's keys."""

    label: int
    name: str
    n: int
    correct: dict[str, int]
    """For "clean" and "worst", as far as the result has those."""

    @property
    def percent(self) -> float:
        """The class's accuracy in percent under all attacks, or on clean images if that is all that was measured.

        The count under attack is never above the clean one, so it is the minimum. Reports find the weakest class by
        this.
        """
        return 100 * min(self.correct.values(), default=0) / self.n


def by_class(result: Result) -> list[ClassCounts]:
    """For each true class in order, how many test images it has, and how many are correct clean and under attack.

    Reports list these, since a mean accuracy can hide a class that fails.
    """
    labels = result.accuracy.labels
    if labels is None:
        return []
    sizes = np.bincount(labels)
    correct = result.correct
    # With a mask as its weights, bincount counts each class's correct images.
    totals = {column: np.bincount(labels, correct[column]) for column in ("clean", "worst") if column in correct}
    return [
        ClassCounts(
            label=label,
            name=result.names.classes.get(label, str(label)),
            n=int(sizes[label]),
            correct={column: int(counts[label]) for column, counts in totals.items()},
        )
        for label in np.flatnonzero(sizes).tolist()
    ]


def by_class_over_seeds(seeds: list[Result]) -> list[ClassCounts]:
    """Each class's numbers of images and of correct ones, summed over one defence's seeds, for the HTML report.

    A class's percentage is then the mean over the seeds. A seed with no predictions yet is left out.
    """
    finished = [classes for classes in map(by_class, seeds) if classes]
    pooled = []
    for same_class in zip(*finished, strict=True):
        first = same_class[0]
        # "worst" is left out until every seed has it.
        shared_columns = [column for column in first.correct if all(column in seed.correct for seed in same_class)]
        correct = {column: sum(seed.correct[column] for seed in same_class) for column in shared_columns}
        pooled.append(ClassCounts(first.label, first.name, len(same_class) * first.n, correct))
    return pooled


def worst_class(classes: list[ClassCounts]) -> ClassCounts | None:
    """The class with the lowest accuracy, which reports point out. Of equals, it is the one with the most images."""
    return min(classes, key=lambda counts: (counts.percent, -counts.n), default=None)
