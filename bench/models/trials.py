"""Chooses among forms of one network by trying them on the device.

On a CPU only --compile rests on a clock, so a repeated run chooses alike.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from attacks import losses
from attacks.faults import one_line, spoils_process
from attacks.search.schedule import MAX_WIDTH
from attacks.target import Target
from bench.errors import PLUGIN_ERRORS, say
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes, shallow_copy
from bench.models.tuning import Tuned, agreement

REPEATS = 3
# Multiplications for each image, below which bf16 is not tried.
# The smallest network that was measured to gain has 3 million; in a tiny one the casts cost more.
FEWEST_PRODUCTS = 2e6
# Checking each mistake in float32 takes some of the gain back.
SMALLEST_GPU_GAIN = 1.2
LOGIT_TOLERANCE = 0.05
GRADIENT_COSINE = 0.9
GPU_CAPABILITY = (8, 0)


def fastest(tuned: Tuned, images: Tensor, may_compile: bool, label: str) -> Tuned:
    # A CPU always gets channels-last, so that its results don't rest on a clock.
    if images.is_cuda and tuned[1].channels_last:
        plain = copy.deepcopy(tuned[0]).to(memory_format=torch.contiguous_format)
        forms = tuned, (plain, replace(tuned[1], channels_last=False))
        tuned = min(forms, key=lambda form: seconds_per_step(form, images))
    return _compiled_if_faster(tuned, images, label) if may_compile else tuned


def seconds_per_step(tuned: Tuned, images: Tensor) -> float:
    """For an attack's step. The first call, which compiles and picks kernels, isn't the shortest."""
    model = _as_target(tuned, images)
    labels = images.new_zeros(len(images), dtype=torch.long)
    step = partial(model.gradient, images, losses.margin, labels)
    return min(devices.undisturbed_seconds(step, images.device) for _ in range(1 + REPEATS))


def _compiled_if_faster(tuned: Tuned, images: Tensor, label: str) -> Tuned:
    compiled = tuned[0], replace(tuned[1], compile=True)
    try:
        gain = seconds_per_step(tuned, images) / seconds_per_step(compiled, images)
        logits = [_as_target(form, images)(images) for form in (compiled, tuned)]
        if not agreement(logits[0], logits[1], 0.05 if tuned[1].bf16 else 0.01).all():
            raise ValueError("its logits change")
    except Exception as error:
        if spoils_process(error):
            raise
        say(f"{label} doesn't compile, so attacks search without --compile: {one_line(error)}")
        return tuned
    say(f"{label} runs {gain:.2f} times as fast compiled, so --compile is {'used' if gain > 1 else 'dropped'}.")
    return compiled if gain > 1 else tuned


def _as_target(tuned: Tuned, images: Tensor) -> Target:
    return Target([Classifier(tuned[0], Head(None), Passes(), tuned[1])], len(images))


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= GPU_CAPABILITY
    # oneDNN can be told to use older instructions.
    return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def in_bf16_if_faster(tuned: Tuned, head: Head, images: Tensor) -> Tuned | None:
    """The network in bf16, if that is faster on the device of `images`."""
    if not has_native_bf16(images.device) or not _holds(lambda: _products(tuned[0], images[:2]) >= FEWEST_PRODUCTS):
        return None
    network = copy.deepcopy(tuned[0])
    for path, layer in network.named_modules():
        # Autocast would cast frozen weights again at every call. Defences read the head's, so those stay.
        if type(layer) in (nn.Conv2d, nn.Linear) and path != head.path:
            layer.bfloat16()
    form = (network, replace(tuned[1], bf16=True))
    batch = images[torch.arange(MAX_WIDTH) % len(images)]

    def is_faster() -> bool:
        return seconds_per_step(tuned, batch) > SMALLEST_GPU_GAIN * seconds_per_step(form, batch)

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
        if spoils_process(error):
            raise
        return False


def count_products(network: nn.Module) -> list[int]:
    """Hooks its convolutions and linear layers. The list fills with the multiplications of each call."""
    counts: list[int] = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda layer, _, out: counts.append(out.numel() * layer.weight[0].numel()))
    return counts


@torch.no_grad()
def _products(network: nn.Module, images: Tensor) -> float:
    """For one image."""
    counts = count_products(watched := shallow_copy(network))
    watched(images.clone())
    return float(sum(counts)) / len(images)
