"""Looks for gradient masking (Athalye et al., ICML 2018): input gradients that are missing, vanishing or wrong."""

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.target import Target


def gradient_flags(
    model: Target, module: nn.Module, images: Tensor, logits: Tensor, *, test_direction: bool, min_share: float = 0.25
) -> list[str]:
    """Tests for gradient masking. Returns a warning for missing, non-finite, vanishing or wrong gradients.

    Raises whatever differentiating the model raises.

    Args:
        model: The defended model.
        module: The PyTorch module inside `model`. It is called directly, as `model` hides missing and non-finite
            gradients.
        images: Images to try it on.
        logits: The model's outputs for those images.
        test_direction: Whether to test that the gradients predict a small step, which needs repeatable outputs.
        min_share: The share of the images that must show a fault for it to be flagged.
    """
    scores = model.scores(logits)  # the classes' logits, without any column by which a detector refuses
    predicted = scores.argmax(1)

    @torch.enable_grad()
    def raw_gradients(images: Tensor, predicted: Tensor) -> tuple[Tensor, ...]:
        """The margin's gradient with respect to the images, and the cross-entropy's with respect to the logits.

        Zeros in the first show a cut gradient, and in the second a saturated softmax.
        """
        images = images.clone().requires_grad_()
        # Another copy, as a defence may change its input in place.
        outputs = model.scores(module(images.clone()))
        (logit_gradients,) = torch.autograd.grad(losses.cross_entropy(outputs, predicted).sum(), outputs)
        (input_gradients,) = torch.autograd.grad(losses.margin(outputs, predicted).sum(), images)
        return input_gradients, logit_gradients

    input_gradients, logit_gradients = model.batcher.map(raw_gradients, images, predicted)
    if not input_gradients.isfinite().all():
        return ["non-finite-gradients"]
    if _share_all_zero(input_gradients) >= min_share:
        return ["no-gradients"]
    flags = []
    if _share_all_zero(logit_gradients) >= min_share:
        flags.append("saturated-loss")
    if test_direction and _mispredicts_step(model, images, scores, input_gradients).float().mean() >= min_share:
        flags.append("misleading-gradients")
    return flags


def _mispredicts_step(
    model: Target, images: Tensor, scores: Tensor, gradients: Tensor, *, step_size: float = 1e-4, max_error: float = 0.5
) -> Tensor:
    """For which images the margin loss's `gradients` fail to predict what a tiny FGSM step does to that loss.

    They fail if they are off by more than the share `max_error`. A true gradient predicts such a step, while one that
    skips part of the defence doesn't, and would mislead attacks. `scores` are the logits at `images`.
    """
    predicted = scores.argmax(1)
    step = (images + step_size * gradients.sign()).clamp(0, 1) - images
    actual_change = losses.margin(model.class_logits(images + step), predicted) - losses.margin(scores, predicted)
    expected_change = (gradients * step).flatten(1).sum(1)
    return (actual_change / expected_change - 1).abs() > max_error


def _share_all_zero(gradients: Tensor) -> float:
    """The share of the images whose gradient is zero everywhere, on which a gradient attack couldn't move."""
    is_all_zero = ~gradients.flatten(1).any(1)
    return float(is_all_zero.float().mean())
