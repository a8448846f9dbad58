"""Watches what a defended model does on a few fixed images."""

import contextlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attacks.target import Target
from bench.errors import PLUGIN_ERRORS
from bench.machine import devices
from bench.models.classifier import Passes
from bench.models.defended import DefendedModel
from bench.store.behaviour import DISTANCES, Behaviour, Reading, close_rows

IMAGES = 8
NOISE_LEVELS = (0.004, 0.03, 0.03, 0.1, 0.3, 1.0)
OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-2
DRAWS_IF_UNREPEATABLE = 8
MAX_INNER_ROWS = 256
PROJECTIONS = 4
ROUNDING = 1e-6
OTHER_SEEDS = 12

Values = dict[str, NDArray[np.float64]]


def observe(defended: DefendedModel) -> Behaviour:
    """Its outputs on clean and noisy images, the base model's outputs inside it, and its input gradients."""
    draws = [_draw(defended) for _ in range(2)]
    if not _repeats(*draws):
        draws += [_draw(defended) for _ in range(DRAWS_IF_UNREPEATABLE - 2)]
    readings = {}
    for name, first in draws[0].items():
        # How often a defence calls the base model may itself be random.
        if all(name in draw and draw[name].shape == first.shape for draw in draws):
            stack = np.stack([draw[name] for draw in draws])
            noise = float(np.sqrt(stack.var(0).sum())) if len(draws) > 2 else 0
            readings[name] = Reading(values=stack.mean(0).tolist(), tolerance=_tolerance(name), noise=noise)
    return Behaviour(
        platform=devices.platform_of(defended.model_and_data.device), readings=readings, brief=defended.traits.slow
    )


def shows_no_change(stored: Behaviour, now: Behaviour, defended: DefendedModel) -> bool:
    """A defence that takes signs turns another platform's rounding into a jump, on any number of the images.

    So there, each value may also differ by as much as it does here when the images are moved by such rounding,
    or when the seed is another: a GPU draws other numbers from the same one.
    """
    if stored.agrees_with(now):
        return True
    if stored.platform == now.platform or not now.repeatable or not stored.has_readings_of(now):
        return False
    jumps: dict[str, list[NDArray[np.float64]]] = {name: [] for name in now.readings}
    readings = [(name, now.readings[name]) for name in stored.readings]
    nudges = [(size * ROUNDING, 0) for size in (1, -1, 2, -2)]
    for nudge, seed in [*nudges, *((0, 1 + each) for each in range(OTHER_SEEDS))]:
        for name, values in _draw(defended, nudge, seed).items():
            jumps.setdefault(name, []).append(values)
        if all(reading.agrees_within(stored.readings[name], jumps[name]) for name, reading in readings):
            return True
    return False


class _Recorder(Passes):
    """Keeps the base model's outputs: a vote or a one-hot output would hide a small change before it."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []

    def count(self, output: Tensor) -> Tensor:
        if self.forward < MAX_INNER_ROWS and len(output):
            self.outputs.append(_projected(output.detach()))
        return super().count(output)


def _draw(defended: DefendedModel, nudge: float = 0, seed: int = 0) -> Values:
    recorder = _Recorder()
    defended = defended.anew(recorder)
    clean = defended.model_and_data.probe[: defended.traits.effort.probe_images]
    noisy = _noisy(clean)
    module = defended.module()
    if nudge:
        clean, noisy = (each + nudge * _fixed_signs(*each.shape).flip(0).to(each) for each in (clean, noisy))
    with recorder.recording() as views:
        values = {"clean outputs": _outputs(module, clean, seed)}
    if alike := [view.detach() for view in views if view.shape[1:] == clean.shape[1:] and len(view)]:
        # Which way a sign falls moves the outputs far, and these hardly at all. Plus 1, as they may be only rounding.
        distances = [(view - clean).flatten(1).norm(dim=1).min() for view in torch.cat(alike)[:MAX_INNER_ROWS]]
        values[DISTANCES] = 1 + torch.stack(distances)[:, None]
    if recorder.outputs:
        values["inner outputs"] = torch.cat(recorder.outputs)[:MAX_INNER_ROWS]
    optional: dict[str, Callable[[], Tensor]] = {}
    if defended.traits.effort.probes_in_depth:
        optional["noisy outputs"] = lambda: _outputs(module, noisy, seed)
        optional["gradients"] = lambda: _gradients(module, clean, seed)
    if defended.declared.surrogate:
        optional["surrogate's gradients"] = lambda: _gradients(defended.surrogate(), clean, seed)
    for name, read in optional.items():
        with contextlib.suppress(*PLUGIN_ERRORS):  # that it fails is part of its behaviour
            values[name] = read()
    return {name: tensor.double().nan_to_num(-1, 0, 0).cpu().numpy() for name, tensor in values.items()}


def _repeats(first: Values, second: Values) -> bool:
    return first.keys() == second.keys() and all(
        values.shape == second[name].shape and close_rows(values, second[name], _tolerance(name)).all()
        for name, values in first.items()
    )


def _tolerance(name: str) -> float:
    # A ReLU on the edge of zero may round either way, which moves a gradient but no output.
    return GRADIENT_TOLERANCE if name.endswith("gradients") else OUTPUT_TOLERANCE


def _outputs(module: nn.Module, images: Tensor, seed: int) -> Tensor:
    with devices.seeded(seed):
        logits = Target([module], IMAGES)(images)
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise TypeError("the defended model must return one tensor of shape (images, classes)")
    return logits


def _gradients(module: nn.Module, images: Tensor, seed: int) -> Tensor:
    with devices.seeded(seed):
        return _projected(Target([module], IMAGES).gradient(images, lambda logits: _projected(logits)[:, 0])[2])


def _noisy(images: Tensor) -> Tensor:
    levels = torch.tensor(NOISE_LEVELS).repeat_interleave(2)
    chosen = images[torch.arange(len(levels)) % len(images)]
    return (chosen + (levels.view(-1, 1, 1, 1) * _fixed_signs(*chosen.shape)).to(chosen)).clamp(0, 1)


def _projected(batch: Tensor) -> Tensor:
    """A few numbers per image that any change is all but sure to move."""
    flat = batch.flatten(1).nan_to_num(0, 0, 0)
    return flat @ _fixed_signs(flat.shape[1], PROJECTIONS).to(flat)


@lru_cache(maxsize=8)
def _fixed_signs(*shape: int) -> Tensor:
    # NumPy promises that this generator gives the same numbers in every release.
    return torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], shape))
