"""Counts a result's correct images: in all, by stage, by class and by draw. Reports' accuracies come from here."""

from dataclasses import dataclass

import numpy as np

from reports.analysis import statistics
from reports.constants import DRAWS
from reports.result import Result


def by_column(result: Result) -> dict[str, int]:
    """How many images are correct when clean, under each finished attack, and in the worst case."""
    return {column: int(mask.sum()) for column, mask in result.correct.items()}


def intervals(result: Result) -> dict[str, tuple[float, float]]:
    """The 95% Wilson interval of each of an analysed result's accuracies, as shares of the images."""
    return {column: statistics.wilson(count, result.setup.n) for column, count in result.accuracy.counts.items()}


def by_stage(result: Result) -> dict[str, dict[str, int]]:
    """For each attack that has several stages, how many images are still correct after each stage."""
    return {
        attack: {stage: int(mask.sum()) for stage, mask in stages.items()}
        for attack, stages in result.accuracy.stages.items()
        if len(stages) > 1
    }


def percent_by_corruption(result: Result) -> dict[str, float]:
    """The accuracy under each corruption in percent, as the mean over its severities."""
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
    """A random defence's counts for "clean" and "worst". Empty for any other defence.

    In the worst case, each image counts under the attack that left the fewest of its draws correct.
    """
    votes = result.accuracy.votes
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
        """The class's accuracy in the worst case, or on clean images where there is no worst case."""
        return 100 * min(self.correct.values(), default=0) / self.n


def by_class(result: Result) -> list[ClassCounts]:
    """The counts of each class that the result has images of, in the order of their labels."""
    labels = result.accuracy.labels
    if labels is None:
        return []
    sizes = np.bincount(labels)
    correct = result.correct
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
    """Each class's counts summed over the seeds of one defence, so that its percentage is their mean."""
    finished = [classes for classes in map(by_class, seeds) if classes]
    pooled = []
    for same_class in zip(*finished, strict=True):
        first = same_class[0]
        shared_columns = [column for column in first.correct if all(column in seed.correct for seed in same_class)]
        correct = {column: sum(seed.correct[column] for seed in same_class) for column in shared_columns}
        pooled.append(ClassCounts(first.label, first.name, len(same_class) * first.n, correct))
    return pooled


def worst_class(classes: list[ClassCounts]) -> ClassCounts | None:
    """The class with the lowest accuracy. Of equals, it is the one with the most images."""
    return min(classes, key=lambda counts: (counts.percent, -counts.n), default=None)
