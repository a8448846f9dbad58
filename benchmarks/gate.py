"""Compares measurements with the committed baseline. Only counts and same-run ratios, never seconds."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

BASELINE = Path(__file__).with_name("baseline.json")
# How far each kind of figure may move in its bad direction. The workload's model is trained on the spot, so
# counts shift a little with the hardware's rounding; ratios of times shift with its load.
WORSE = {
    "correct": lambda now, then: now < then - 10,
    "extra_robust": lambda now, then: now > max(then, 0) + 1,
    "passes": lambda now, then: now > then,
    "pass_ratio": lambda now, then: now > 1.3 * then,
    "calls": lambda now, then: now > 1.5 * then,
    "waits": lambda now, then: now > 1.5 * then,
    "waits_per_call": lambda now, then: now > 1.2 * then,
    "wait_ratio": lambda now, then: now > min(1, 1.3 * then),
    "time_ratio": lambda now, then: now > 1.5 * then,
}
# A disturbance passes and a regression stays, so a ratio of times fails only if it is over its bound this often.
MEASUREMENTS = 4


class Gate:
    def __init__(self, device: str, path: Path = BASELINE) -> None:
        self.device = device
        self.path = path
        self.stored = json.loads(path.read_text())
        self.measured: dict[str, dict[str, float]] = {}
        self.measured_again: dict[str, list[float]] = {}
        """Every ratio of times, for each benchmark that needed more than one."""

    def regressions(
        self,
        name: str,
        figures: dict[str, float],
        allow_new: bool = False,
        measure_time_ratio: Callable[[], float] | None = None,
    ) -> list[str]:
        """`measure_time_ratio` is called if `figures` has no such ratio, and again while it is over its bound."""
        baseline = self._baseline(name)
        if measure_time_ratio:
            ratios = [figures["time_ratio"] if "time_ratio" in figures else measure_time_ratio()]
            then = baseline.get("time_ratio", math.inf)
            while WORSE["time_ratio"](ratios[-1], then) and len(ratios) < MEASUREMENTS:
                ratios.append(measure_time_ratio())
                self.measured_again[name] = ratios
            figures = figures | {"time_ratio": min(ratios)}
        self.measured[name] = {kind: float(f"{value:.3g}") for kind, value in figures.items()}
        if not baseline and name not in self.stored["cpu"]:
            return [] if allow_new else [f"{name} has no baseline; add it with --update-baseline"]
        return [
            f"{name}: {kind} is {figures[kind]:.3g}, against a baseline of {then:.3g}"
            for kind, then in baseline.items()
            if WORSE[kind](figures[kind], then)
        ]

    def summary(self) -> Iterator[str]:
        for name, figures in self.measured.items():
            yield f"{name}: " + ", ".join(f"{kind} {value:g}" for kind, value in figures.items())
        for name, ratios in self.measured_again.items():
            listed = ", ".join(f"{ratio:.3g}" for ratio in ratios)
            then = self._baseline(name)["time_ratio"]
            yield f"Measured again: {name}, whose time_ratio was {listed}, against a baseline of {then:.3g}"

    def save_if_passed(self, exit_status: int) -> None:
        if exit_status == 0:
            self.stored[self.device] = self.stored.get(self.device, {}) | self.measured
            self.path.write_text(json.dumps(self.stored, indent=1, sort_keys=True) + "\n")

    def _baseline(self, name: str) -> dict[str, float]:
        # Another device's counts still hold; its ratios of times don't.
        borrowed = {kind: value for kind, value in self.stored["cpu"].get(name, {}).items() if kind != "time_ratio"}
        return self.stored.get(self.device, {}).get(name) or borrowed
