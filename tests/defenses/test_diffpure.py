from pathlib import Path

import pytest
import torch

from bench.machine import devices
from tests import helpers
from tests.defenses.building import IMAGES, seen_by_model
from tests.diffusion import save_tiny_ddpm
from tests.helpers import cli, refusal, run


@pytest.mark.parametrize("steps", [10, 4, 1])
def test_diffpure_and_its_gradient_are_those_of_the_schedulers_own_steps(steps):
    pipeline = save_tiny_ddpm("ddpm")
    scheduler = pipeline.scheduler
    images = IMAGES.clone().requires_grad_()
    scheduler.set_timesteps(timesteps=list(range(99, -1, -100 // steps)))
    with devices.seeded(0):
        x = scheduler.add_noise(2 * images - 1, torch.randn_like(images), torch.tensor(99))
        for t in scheduler.timesteps:
            result = scheduler.step(pipeline.unet(x, t).sample, t, x)
            x = result.prev_sample
    expected = (result.pred_original_sample + 1) / 2  # the last step adds no noise
    with devices.seeded(0):
        purified = seen_by_model(f"diffpure@model=ddpm@steps={steps}", images)
    assert torch.allclose(purified, expected, atol=1e-4)
    (gradient,) = torch.autograd.grad(purified.sum(), images)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), images)
    assert torch.allclose(gradient, expected_gradient, atol=1e-3)


def test_diffpure_refuses_other_data_and_notices_new_weights(toy):
    flags = [*toy, "--n", 4, "--attacks", "none", "--defenses"]
    assert "made for images of 3x32x32, and these are 1x6x6" in refusal("run", *flags, "diffpure")
    save_tiny_ddpm("other", side=8)
    assert "made for images of 1x8x8" in refusal("run", *flags, "diffpure@model=other")
    Path("empty").mkdir()
    assert "doesn't load" in refusal("run", *flags, "diffpure@model=empty")
    save_tiny_ddpm("ddpm")
    run(*flags, "diffpure@model=ddpm@steps=1")
    save_tiny_ddpm("ddpm", seed=1)
    assert "afresh" in cli("run", *flags, "diffpure@model=ddpm@steps=1", "--no-tracking").err


@pytest.mark.slow
def test_the_real_diffusion_model_takes_most_of_the_noise_out_of_real_images(shared):
    images, _ = helpers.shared_images("cifar10", 4)
    with torch.no_grad():
        error = (seen_by_model("diffpure@steps=2", images) - images).square().mean().sqrt()
    assert error < 0.06  # the noise at step 100 is 0.17
