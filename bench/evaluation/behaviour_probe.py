"""Records what a defended model does on a few fixed images, so that a later run can tell whether it has changed.

No hash sees everything that a model depends on, so stored results are reused only if this behaviour agrees too.
"""

from contextlib import suppress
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

BATCH_SIZE = 8
"""Fixed, so that the readings don't depend on the run's batch size."""
MAX_INNER_ROWS = 256
"""The most inputs or outputs of the base model that a reading holds."""

Measurements = dict[str, NDArray[np.float64]]
"""One look at a model: by the name of each quantity, such as "clean outputs", a matrix with a row for each image."""


def observe(defended: DefendedModel, *, repeats_if_noisy: int = 8) -> Behaviour:
    """Fingerprints a defended model on a few fixed images, so that cached results are reused only if it is unchanged.

    That covers its outputs on clean and noisy images, those of the classifier inside it, and its input gradients. A
    slow model is spared the noisy images and its own gradients. Where two seeded measurements differ, the mean of
    `repeats_if_noisy` is recorded, with their spread.
    """
    first = _measure(defended)
    second = _measure(defended)
    repeats = [first, second]
    is_noisy = not _measurements_agree(first, second)
    if is_noisy:
        repeats += [_measure(defended) for _ in range(repeats_if_noisy - 2)]
    readings = {}
    for name, values in first.items():
        # A quantity whose shape varies is dropped, as when a defence calls its classifier a random number of times.
        if all(name in repeat and repeat[name].shape == values.shape for repeat in repeats):
            stack = np.stack([repeat[name] for repeat in repeats])
            noise = float(np.sqrt(stack.var(0).sum())) if is_noisy else 0
            readings[name] = Reading(values=stack.mean(0).tolist(), tolerance=_tolerance_of(name), noise=noise)
    platform = devices.platform_of(defended.model_and_data.device)
    # `brief` says that the model is slow, and so got fewer images and measurements.
    return Behaviour(platform=platform, readings=readings, brief=defended.traits.slow)


def shows_no_change(
    stored: Behaviour, now: Behaviour, defended: DefendedModel, *, rounding: float = 1e-6, other_seeds: int = 12
) -> bool:
    """Whether a model behaves on a few fixed images as it did when its results were stored, so they may be reused.

    On other hardware an exact match is too much to ask. In a defence that takes the sign of a gradient, other rounding
    can make any image's outputs jump, and a GPU draws other numbers from the same seed. So across platforms, each value
    may also differ by as much as it jumps here under imitated rounding, or under another seed.

    Args:
        stored: The model's outputs and gradients on those images (its readings) when the results were stored.
        now: The same readings, taken now.
        defended: The model as it is now.
        rounding: How far pixels are moved to imitate other rounding.
        other_seeds: How many other seeds are tried.
    """
    if stored.agrees_with(now):
        return True
    # No allowance is made on the same hardware, for noise that ignores the seed, or if other things were measured.
    if stored.platform == now.platform or not now.repeatable or not stored.has_readings_of(now):
        return False
    # Each is a pair of how far the pixels are moved, and a seed.
    other_roundings = [(multiple * rounding, 0) for multiple in (1, -1, 2, -2)]
    other_draws = [(0.0, seed) for seed in range(1, other_seeds + 1)]
    variants: dict[str, list[NDArray[np.float64]]] = {name: [] for name in now.readings}
    for nudge, seed in [*other_roundings, *other_draws]:
        for name, values in _measure(defended, nudge, seed).items():
            variants.setdefault(name, []).append(values)
        if all(
            now.readings[name].agrees_given_jumps(reading, variants[name]) for name, reading in stored.readings.items()
        ):
            return True
    return False


class _OutputRecorder(Passes):
    """A counter of passes that also keeps the base model's outputs, where a vote or a one-hot would hide a change."""

    def __init__(self) -> None:
        """Starts a counter of the inner classifier's passes that also keeps its `outputs`, to fingerprint a defence."""
        super().__init__()
        self.outputs: list[Tensor] = []

    def count(self, output: Tensor) -> Tensor:
        """Counts a forward pass of the classifier inside a defence, and keeps a few numbers that sum up its `output`.

        Those of the first passes go into a fingerprint, by which a later run can tell that the model has changed.
        """
        # `self.forward` is the number of images so far. The limit and the random projection keep what is stored small.
        if self.forward < MAX_INNER_ROWS and len(output):
            self.outputs.append(_projected(output.detach()))
        return super().count(output)


def _measure(defended: DefendedModel, nudge: float = 0, seed: int = 0) -> Measurements:
    """Takes one fingerprint of a defended model, by which a change in it can be noticed: outputs and gradients by name.

    A fresh copy of the model runs under `seed` on a few fixed images. Their pixels are moved by ±`nudge`, to imitate
    other hardware's rounding.
    """
    recorder = _OutputRecorder()  # sees every call of the classifier inside the defence
    defended = defended.with_own_network(recorder)
    clean = defended.model_and_data.probe_images[: defended.traits.effort.probe_images]
    noisy = _with_fixed_noise(clean)
    module = defended.module()
    if nudge:
        clean = _nudged(clean, nudge)
        noisy = _nudged(noisy, nudge)

    # What the defence feeds the classifier inside it, and what that returns, show changes that a vote would hide.
    with recorder.recording() as base_inputs:
        values = {"clean outputs": _outputs(module, clean, seed)}
    base_images = [batch.detach() for batch in base_inputs if batch.shape[1:] == clean.shape[1:] and len(batch)]
    # Each input is summed up by its distance to the nearest clean image. Only the first are kept, to save space.
    if base_images:
        values[DISTANCES] = _distances_to_nearest(torch.cat(base_images)[:MAX_INNER_ROWS], clean)
    if recorder.outputs:
        values["inner outputs"] = torch.cat(recorder.outputs)[:MAX_INNER_ROWS]

    # A slow model is spared the next two. One that raises is left out, and its absence is part of the fingerprint.
    if defended.traits.effort.probes_in_depth:
        with suppress(*PLUGIN_ERRORS):
            values["noisy outputs"] = _outputs(module, noisy, seed)
        with suppress(*PLUGIN_ERRORS):
            values["gradients"] = _gradients(module, clean, seed)
    if defended.declared.surrogate:  # the defence supplies a differentiable stand-in for BPDA
        with suppress(*PLUGIN_ERRORS):
            values["surrogate's gradients"] = _gradients(defended.surrogate(), clean, seed)
    # NaN becomes -1 and infinities 0, so that the values can be stored and compared.
    return {name: tensor.double().nan_to_num(-1, 0, 0).cpu().numpy() for name, tensor in values.items()}


def _distances_to_nearest(base_images: Tensor, clean: Tensor) -> Tensor:
    """A column of 1 plus the L2 distance from each image that a defence fed its classifier to the nearest clean one.

    It is part of the fingerprint that shows whether a defence has changed. If the defence takes signed gradient steps,
    rounding may flip a sign, which moves its logits far but these distances hardly at all. The 1 is added because
    tolerances are relative, and a distance may be nothing but rounding.
    """
    distances = [(image - clean).flatten(1).norm(dim=1).min() for image in base_images]
    return 1 + torch.stack(distances)[:, None]


def _measurements_agree(first: Measurements, second: Measurements) -> bool:
    """Whether two fingerprints of a model, its outputs and gradients by name, are the same but for rounding.

    If two under one seed aren't, the model is noisy, and its fingerprint has to be averaged.
    """
    if first.keys() != second.keys():
        return False
    return all(
        values.shape == second[name].shape and close_rows(values, second[name], _tolerance_of(name)).all()
        for name, values in first.items()
    )


def _tolerance_of(name: str, *, for_outputs: float = 1e-4, for_gradients: float = 1e-2) -> float:
    """By what share the outputs or gradients called `name` may differ between runs before a model counts as changed.

    Gradients get more room: a ReLU on the edge of zero may round either way, which moves a gradient but no output.
    """
    return for_gradients if name.endswith("gradients") else for_outputs


def _outputs(module: nn.Module, images: Tensor, seed: int) -> Tensor:
    """A module's logits under `seed`, for the fingerprint that shows whether it has changed since an earlier run.

    Raises TypeError if what it returns is no matrix.
    """
    with devices.seeded(seed):
        logits = Target([module], BATCH_SIZE)(images)
    if not isinstance(logits, Tensor) or logits.dim() != 2:
        raise TypeError("the defended model must return one tensor of shape (images, classes)")
    return logits


def _gradients(module: nn.Module, images: Tensor, seed: int) -> Tensor:
    """A few numbers for each image that sum up a module's input gradient, for the fingerprint of its behaviour.

    A change in the backward pass alone leaves the outputs as they were, but makes cached attack results stale.
    """

    def mix_of_logits(logits: Tensor) -> Tensor:
        """One number for each image to differentiate: a fixed ±1 sum of its logits, so that every class counts."""
        return _projected(logits)[:, 0]

    with devices.seeded(seed):
        _, _, gradients = Target([module], BATCH_SIZE).gradient(images, mix_of_logits)
        return _projected(gradients)


def _with_fixed_noise(images: Tensor, *, levels: tuple[float, ...] = (0.004, 0.03, 0.03, 0.1, 0.3, 1.0)) -> Tensor:
    """Two noisy images for each of the `levels`, with each pixel moved up or down by that much, the same in every run.

    A model's fingerprint includes these, as a change in a defence may not show on clean images. The levels run from one
    grey level to the whole range, with twice as many images near the usual eps of 8/255.
    """
    sizes = torch.tensor(levels).repeat_interleave(2)
    chosen = images[torch.arange(len(sizes)) % len(images)]
    noise = sizes.view(-1, 1, 1, 1) * _fixed_signs(*chosen.shape)
    return (chosen + noise.to(chosen)).clamp(0, 1)


def _nudged(images: Tensor, size: float) -> Tensor:
    """The images with each pixel moved by ±`size` in a fixed pattern, to imitate other hardware's rounding."""
    # The images may already carry noise with these same signs. Reversing the rows gives each another pattern.
    signs = _fixed_signs(*images.shape).flip(0)
    return images + size * signs.to(images)


def _projected(batch: Tensor, *, dimensions: int = 4) -> Tensor:
    """A fixed random projection of each row of `batch` to a few numbers, to keep a model's stored fingerprint small.

    Any change in the row is all but sure to move them.
    """
    flat = batch.flatten(1).nan_to_num(0, 0, 0)
    return flat @ _fixed_signs(flat.shape[1], dimensions).to(flat)


@lru_cache(maxsize=8)
def _fixed_signs(*shape: int) -> Tensor:
    """A tensor of random ±1 that is the same on every machine, so that fingerprints of a model can be compared.

    NumPy promises never to change this generator.
    """
    return torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], shape))
