"""Compares measurements with the committed baseline. Only counts and same-run ratios, never seconds."""

import json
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
    "waits_per_call": lambda now, then: now > 1.2 * then,
    "wait_ratio": lambda now, then: now > min(1, 1.3 * then),
    "time_ratio": lambda now, then: now > 1.5 * then,
}


class Gate:
    def __init__(self, device: str, path: Path = BASELINE) -> None:
        self.device, self.path, self.stored = device, path, json.loads(path.read_text())
        self.measured: dict[str, dict[str, float]] = {}

    def regressions(self, name: str, figures: dict[str, float], allow_new: bool = False) -> list[str]:
        self.measured[name] = {kind: float(f"{value:.3g}") for kind, value in figures.items()}
        own = self.stored.get(self.device, {}).get(name)
        # Another device's counts still hold; its ratios of times don't.
        borrowed = {kind: value for kind, value in self.stored["cpu"].get(name, {}).items() if kind != "time_ratio"}
        if own is None and name not in self.stored["cpu"]:
            return [] if allow_new else [f"{name} has no baseline; add it with --update-baseline"]
        return [
            f"{name}: {kind} is {figures[kind]:.3g}, against a baseline of {then:.3g}"
            for kind, then in (own or borrowed).items()
            if WORSE[kind](figures[kind], then)
        ]

    def save_if_passed(self, exit_status: int) -> None:
        if exit_status == 0:
            self.stored[self.device] = self.stored.get(self.device, {}) | self.measured
            self.path.write_text(json.dumps(self.stored, indent=1, sort_keys=True) + "\n")
