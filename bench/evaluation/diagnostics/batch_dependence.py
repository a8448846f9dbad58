"""Finds out whether a defended model's answer for an image depends on the batch that the image is in."""

import torch
from torch import Tensor, nn

from attacks.target import Target
from bench.evaluation.diagnostics.randomness import seeded_logits
from bench.evaluation.judge import with_rounding_noise
from bench.models.defended import DefendedModel
from bench.models.tuning import agreement
from reports.constants import BLOCK


def depends_on_batch(
    defended: DefendedModel, module: nn.Module, images: Tensor, logits: Tensor, *, is_random: bool
) -> bool:
    """Whether an image's output depends on the other images in its batch, on its place there, or on the batch's size.

    Such a defence must be scored in fixed batches, or a change of batch could pass for an attack's success.

    Args:
        defended: The defended model. If it is slow, only the effect of the other images is tested.
        module: The defended model as a PyTorch module, which is what gets called.
        images: One batch to try it on.
        logits: The model's logits for that batch, under the fixed seed of `seeded_logits`.
        is_random: Whether the defence adds noise. That noise must repeat under one seed.
    """
    in_one_batch = Target([module], len(images))
    in_run_batches = Target([module], defended.batch_size)
    if _depends_on_neighbours(in_one_batch, images, logits):
        return True
    if not defended.traits.effort.probes_in_depth:  # too slow for the other tests
        return False
    # Some defences adapt only to batches above a certain size, so one of the run's size is tried too. That size
    # is at most the run's number of images, and the `BLOCK` images that are evaluated together.
    run_size = min(defended.batch_size, defended.model_and_data.n, BLOCK)
    large_batch = images[torch.arange(max(len(images), run_size)) % len(images)]
    if is_random:  # its noise changes with an image's place and the batch's size, so only the neighbours are varied
        return _depends_on_neighbours(in_run_batches, large_batch, seeded_logits(in_run_batches, large_batch))
    if _depends_on_position(defended, module, images[0]):
        return True
    # The batch's size matters if most of a few images get other logits when alone, or in the large batch.
    tolerance = max(1e-3, _rounding_tolerance(in_one_batch, images))
    compared = slice(4)
    when_alone = torch.cat([in_one_batch(image[None]) for image in images[compared]])
    when_among_many = in_run_batches(large_batch)[compared]
    shares_agreeing = [
        agreement(other, logits[compared], tolerance).float().mean() for other in (when_alone, when_among_many)
    ]
    return any(share < 0.5 for share in shares_agreeing)


def _depends_on_neighbours(model: Target, images: Tensor, logits: Tensor) -> bool:
    """Whether an image's output depends on the rest of its batch, as it does under test-time batch norm.

    The odd images are inverted, and the even ones' outputs compared with their `logits` from before. Those keep their
    places in a batch of the same size, so that their rounding and their noise are the same.
    """
    with_other_neighbours = images.clone()
    with_other_neighbours[1::2] = 1 - with_other_neighbours[1::2]
    before = logits[::2]
    after = seeded_logits(model, with_other_neighbours)[::2]
    if agreement(after, before, 1e-5).all():  # a quick test, which spares measuring the effect of rounding
        return False
    return not agreement(after, before, _rounding_tolerance(model, images)).all()


@torch.no_grad()
def _depends_on_position(defended: DefendedModel, module: nn.Module, image: Tensor, *, copies: int = 4) -> bool:
    """Whether a defence treats an image differently by its position in the batch, as noise from a fixed seed does.

    It gets a batch of copies of one image. What it feeds the classifier inside it is compared, since the outputs may
    hide the effect: the noise may be small, or the output a one-hot.
    """
    with defended.passes.recording() as base_inputs:
        module(torch.stack([image] * copies))
    # There is nothing to compare unless the classifier got all the copies in one batch.
    if not base_inputs or len(base_inputs[0]) < copies:
        return False
    first_batch = base_inputs[0].detach()
    equals_first_copy = agreement(first_batch, first_batch[:1].expand_as(first_batch), 1e-5)
    return int(equals_first_copy.sum()) == 1  # only the first copy equals itself


def _rounding_tolerance(model: Target, images: Tensor, *, margin: float = 3, max_effect: float = 0.2) -> float:
    """How large a relative change in a model's logits could be mere rounding, and so shows no effect of the batch.

    That is `margin` times the most that simulated rounding moves them, which a defence that takes the sign of a
    gradient amplifies. A change above `max_effect` is left out: a one-hot that happens to flip says nothing about the
    rest.
    """
    logits = seeded_logits(model, images).nan_to_num()
    moved = torch.stack([seeded_logits(model, with_rounding_noise(images)).nan_to_num() for _ in range(3)])
    effects = (moved - logits).norm(dim=2) / logits.norm(dim=1).clamp_min(1e-30)
    largest_effect = float(effects.masked_fill(effects > max_effect, 0).max())
    return margin * largest_effect
