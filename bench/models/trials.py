"""Chooses among forms of one network by timing them on the device."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from attacks import losses
from attacks.target import Target
from bench.errors import one_line, say
from bench.machine import crashes, devices
from bench.models.classifier import Classifier, Head, Passes
from bench.models.tuning import Tuned, agreement

REPEATS = 3


def fastest(tuned: Tuned, images: Tensor, may_compile: bool, label: str) -> Tuned:
    # A CPU always gets channels-last, so that its results don't rest on a clock.
    if images.is_cuda and tuned[1].channels_last:
        plain = copy.deepcopy(tuned[0]).to(memory_format=torch.contiguous_format)
        forms = tuned, (plain, replace(tuned[1], channels_last=False))
        tuned = min(forms, key=lambda form: seconds_per_step(form, images))
    return _compiled_if_faster(tuned, images, label) if may_compile else tuned


def seconds_per_step(tuned: Tuned, images: Tensor) -> float:
    """For an attack's step. The first call, which compiles and picks kernels, isn't the shortest."""
    model, labels = _as_target(tuned, images), images.new_zeros(len(images), dtype=torch.long)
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
        if crashes.spoils_process(error):
            raise
        say(f"{label} doesn't compile, so attacks search without --compile: {one_line(error)}")
        return tuned
    say(f"{label} runs {gain:.2f} times as fast compiled, so --compile is {'used' if gain > 1 else 'dropped'}.")
    return compiled if gain > 1 else tuned


def _as_target(tuned: Tuned, images: Tensor) -> Target:
    return Target([Classifier(tuned[0], Head(None), Passes(), tuned[1])], len(images))
