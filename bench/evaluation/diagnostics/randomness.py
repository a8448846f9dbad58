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
    """Whether a defence adds noise, be it visible in the outputs or not. If so it needs EOT, and repeated calls.

    Args:
        defended: The defended model.
        model: The same model, wrapped so that it can be called on any batch.
        images: Images to try it on.
        logits: The model's outputs for those images in an earlier call.
    """
    return _outputs_vary(model, images, logits) or _has_hidden_noise(defended, model, images, logits)


def obeys_seed(defended: DefendedModel, model: Target, images: Tensor) -> bool:
    """Whether a random defence repeats itself under one seed, in its outputs and in what it feeds its classifier.

    Only then can a clean image and its adversarial example be compared under the same noise.
    """
    effort = defended.traits.effort  # how many images and calls to spend, which is fewer for a slow defence

    def seeded_trace() -> list[Tensor]:
        """The defence's outputs and what it fed its classifier in one seeded call, to compare with other such calls."""
        with devices.seeded(0):
            return _trace(defended, model, images[: effort.repeated_images])

    first = seeded_trace()
    return all(_traces_agree(seeded_trace(), first) for _ in range(effort.repeats))


def _outputs_vary(model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether two more calls on `images` give other outputs than `logits`, which shows that the model is random.

    A difference as small as a GPU's rounding counts only if the calls also draw random numbers.
    """
    generators_before = devices.generator_states()
    repeats = [model(images) for _ in range(2)]
    drew_numbers = devices.generator_states() != generators_before
    tolerance = 0 if drew_numbers else KERNEL_NOISE
    return not all(agreement(repeat, logits, tolerance).all() for repeat in repeats)


def _has_hidden_noise(defended: DefendedModel, model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether a defence is random although its outputs repeat, as when a vote or a threshold hides its noise.

    It is if it draws random numbers and returns decisions, such as one-hots or refusals, or if it feeds the classifier
    inside it something else in each call.
    """
    first = _trace(defended, model, images)
    generators_before = devices.generator_states()
    second = _trace(defended, model, images)
    has_few_values = 2 * len(logits.unique()) < logits.numel()  # ordinary logits hardly ever repeat a value
    decides_hard = model.refuses or has_few_values
    if decides_hard and devices.generator_states() != generators_before:
        return True
    return not _traces_agree(first, second)


def _trace(defended: DefendedModel, model: Target, images: Tensor) -> list[Tensor]:
    """Calls a defended model once, and returns its outputs and the first few batches that it fed its classifier.

    Comparing two such lists shows noise that the outputs alone would hide.
    """
    with defended.passes.recording(_FirstInputs()) as base_inputs:
        outputs = model(images)
        return [outputs, *base_inputs]


def _traces_agree(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether two calls to a defence gave the same outputs, and fed its classifier the same, but for a GPU's rounding.

    If they didn't, the defence is random.
    """
    if len(first) != len(second):
        return False
    return all(
        one.shape == other.shape and agreement(one, other, KERNEL_NOISE).all()
        for one, other in zip(first, second, strict=True)
    )


class _FirstInputs(list[Tensor]):
    """A list of the base model's inputs that keeps only the first `limit`: all those of a large vote wouldn't fit."""

    def __init__(self, limit: int = 4) -> None:
        """Starts a list for the batches that a defence feeds its classifier, which keeps only the first `limit`."""
        super().__init__()
        self._limit = limit

    def append(self, base_input: Tensor) -> None:
        """Keeps a batch that a defence fed its classifier, for tests of its randomness, unless the list is full."""
        if len(self) < self._limit:
            super().append(base_input.detach())
