"""Whether our search may explore in bf16. On a CPU nothing here rests on a clock, so a repeated run chooses alike."""

import copy
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.search.schedule import MAX_WIDTH
from attacks.target import Target
from bench.errors import PLUGIN_ERRORS
from bench.machine import crashes
from bench.models import trials
from bench.models.classifier import Head, shallow_copy
from bench.models.tuning import Tuned, agreement

# For each image. The smallest network that was measured to gain has 3 million; in a tiny one the casts cost more.
FEWEST_PRODUCTS = 2e6
# Checking each mistake in float32 takes some of the gain back.
SMALLEST_GPU_GAIN = 1.2
LOGIT_TOLERANCE, GRADIENT_COSINE = 0.05, 0.9
GPU_CAPABILITY = (8, 0)


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= GPU_CAPABILITY
    # oneDNN can be told to use older instructions.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def faster_form(tuned: Tuned, head: Head, images: Tensor) -> Tuned | None:
    """The network in bf16, if that is faster on the device of `images`."""
    if not has_native_bf16(images.device) or not _holds(lambda: _products(tuned[0], images[:2]) >= FEWEST_PRODUCTS):
        return None
    network = copy.deepcopy(tuned[0])
    for path, layer in network.named_modules():
        # Autocast would cast frozen weights again at every call. Defences read the head's, so those stay.
        if type(layer) in (nn.Conv2d, nn.Linear) and path != head.path:
            layer.bfloat16()
    form, batch = (network, replace(tuned[1], bf16=True)), images[torch.arange(MAX_WIDTH) % len(images)]

    def is_faster() -> bool:
        return trials.seconds_per_step(tuned, batch) > SMALLEST_GPU_GAIN * trials.seconds_per_step(form, batch)

    return form if not images.is_cuda or _holds(is_faster) else None


def agrees(make: Callable[[Tuned], Target], rough: Tuned, exact: Tuned, images: Tensor, labels: Tensor) -> bool:
    """Whether the model that `make` builds around each form has about the same logits and gradients."""

    def is_alike() -> bool:
        model = make(exact)
        logits, _, gradients = model.gradient(images, losses.margin, labels)
        # One rival for both, as rounding can swap two that are level.
        rivals = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
        rough_logits, _, rough_gradients = make(rough).gradient(images, losses.targeted_margin, labels, rivals)
        cosines = torch.cosine_similarity(rough_gradients.flatten(1), gradients.flatten(1), eps=1e-30)
        # Around their mean: a large offset that all share would hide that rounding has drowned their differences.
        centred = [each - each.mean(1, keepdim=True) for each in (rough_logits, logits)]
        close = agreement(centred[0], centred[1], LOGIT_TOLERANCE) & (cosines >= GRADIENT_COSINE)
        return bool(close.float().mean() >= 0.75)

    return _holds(is_alike)


def _holds(trial: Callable[[], bool]) -> bool:
    """Users' code needn't work in bf16."""
    try:
        return trial()
    except PLUGIN_ERRORS as error:
        if crashes.spoils_process(error):
            raise
        return False


@torch.no_grad()
def _products(network: nn.Module, images: Tensor) -> float:
    """The multiplications that its convolutions and linear layers spend on one image."""
    watched, counts = shallow_copy(network), []
    for layer in watched.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda layer, _, out: counts.append(out.numel() * layer.weight[0].numel()))
    watched(images.clone())
    return float(sum(counts)) / len(images)
