"""Finds out whether a defended model is random, and whether a seed fixes its noise."""

from torch import Tensor

from attacks.target import Target
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.models.tuning import agreement

KERNEL_NOISE = 1e-5
"""The share by which two calls may differ because some of a GPU's kernels round differently each time."""


def seeded_logits(model: Target, images: Tensor) -> Tensor:
    """The model's logits under a fixed seed, so that two calls meet the same noise."""
    with devices.seeded(0):
        return model(images)


def is_random(defended: DefendedModel, model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether a defence adds noise, be it visible in the outputs or not.

    Args:
        defended: The defended model.
        model: The same, ready to call.
        images: Images to try it on.
        logits: Its outputs for them in an earlier call.
    """
    return _outputs_vary(model, images, logits) or _has_hidden_noise(defended, model, images, logits)


def obeys_seed(defended: DefendedModel, model: Target, images: Tensor) -> bool:
    """Whether a random defence repeats itself under one seed, in its outputs and in what it hands the base model."""
    effort = defended.traits.effort

    def seeded_trace() -> list[Tensor]:
        with devices.seeded(0):
            return _trace(defended, model, images[: effort.repeated_images])

    first = seeded_trace()
    return all(_traces_agree(seeded_trace(), first) for _ in range(effort.repeats))


def _outputs_vary(model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether two more calls on `images` give other outputs than `logits`.

    A difference as small as a GPU's rounding counts only if the calls also draw random numbers.
    """
    generators_before = devices.generator_states()
    repeats = [model(images) for _ in range(2)]
    drew_numbers = devices.generator_states() != generators_before
    tolerance = 0 if drew_numbers else KERNEL_NOISE
    return not all(agreement(repeat, logits, tolerance).all() for repeat in repeats)


def _has_hidden_noise(defended: DefendedModel, model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether a defence has noise that a hard decision hides, which changes the output only for a rare image.

    It has if it makes hard decisions and draws random numbers, or if it hands the base model something else each call.
    """
    first = _trace(defended, model, images)
    generators_before = devices.generator_states()
    second = _trace(defended, model, images)
    has_few_values = 2 * len(logits.unique()) < logits.numel()
    decides_hard = model.refuses or has_few_values
    if decides_hard and devices.generator_states() != generators_before:
        return True
    return not _traces_agree(first, second)


def _trace(defended: DefendedModel, model: Target, images: Tensor) -> list[Tensor]:
    """Calls the defended model once. Returns its outputs, and then the first few inputs that it gave the base model."""
    with defended.passes.recording(_FirstInputs()) as base_inputs:
        outputs = model(images)
        return [outputs, *base_inputs]


def _traces_agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two lists of tensors are the same, but for a GPU's rounding."""
    if len(first) != len(second):
        return False
    return all(
        one.shape == other.shape and agreement(one, other, KERNEL_NOISE).all()
        for one, other in zip(first, second, strict=True)
    )


class _FirstInputs(list[Tensor]):
    """A list of the base model's inputs that keeps only the first `limit`: all those of a large vote wouldn't fit."""

    def __init__(self, limit: int = 4) -> None:
        super().__init__()
        self._limit = limit

    def append(self, base_input: Tensor) -> None:
        """Keeps an input of the base model, unless the list is full."""
        if len(self) < self._limit:
            super().append(base_input.detach())
