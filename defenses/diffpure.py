"""DiffPure: purification by a diffusion model."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from defenses.base import Model, Preprocessed, Shape, State, Train, require_positive

CIFAR_MODEL = "google/ddpm-cifar10-32"
CIFAR_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class DiffPure:
    """Adds the noise of diffusion step t, and denoises with a diffusion model.

    This is DiffPure (Nie et al., ICML 2022), with a DDPM from diffusers. The authors solve a score model's reverse SDE
    in 100 steps, where we take steps of the DDPM sampler. Gradients go through the sampler itself, by checkpointing.

    Args:
        t: The diffusion step whose noise is added. The default model has 1,000.
        steps: The number of denoising steps. 1 gives the one-shot denoiser of Carlini et al. (ICLR 2023).
        model: The diffusion model: a name on the model hub, or a folder that diffusers saved.
    """

    t: int = 100
    steps: int = 10
    model: str = CIFAR_MODEL

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's settings for DiffPure, which adds diffusion step `t`'s noise and undoes it in `steps`.

        Each denoising step goes back by at least one diffusion step, so there can't be more than `t`.
        """
        require_positive(t=self.t, steps=self.steps)
        if self.steps > self.t:
            raise ValueError("steps can't be more than t")

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        """Why DiffPure can't run, for the user: its diffusion model doesn't load or doesn't fit. None if it can run."""
        # The default's shape is known, so that other data is refused with no download.
        if self.model == CIFAR_MODEL and shape != CIFAR_SHAPE:
            return self._wrong_shape_message(CIFAR_SHAPE, shape)
        if find_spec("diffusers") is None:
            return "it needs diffusers: pip install 'defense-bench[diffusion]'"
        try:
            unet, alpha_bars = _load_ddpm(self.model)
        except (OSError, ValueError) as error:
            first_line, _, _ = str(error).strip().partition("\n")
            cause = first_line[:120]
            return f"{self.model} doesn't load ({cause}). Give diffpure@model=FOLDER, a copy of a DDPM from the hub"
        # There is one alpha-bar for each of the diffusion model's steps.
        if self.t > len(alpha_bars):
            return f"t is {self.t}, and {self.model} has {len(alpha_bars)} steps"
        size = unet.config.sample_size
        sides = (size, size) if isinstance(size, int) else size
        made_for = (unet.config.in_channels, *sides)
        return None if shape == made_for else self._wrong_shape_message(made_for, shape)

    def fit(self, model: Model, train: Train) -> State:
        """DiffPure purifies with a diffusion model that is already trained, so there are no tensors for `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier: it adds diffusion step `t`'s noise, and denoises in `steps` DDPM steps."""
        unet, alpha_bars = _load_ddpm(self.model)
        # The diffusion times to visit, from the noisiest. diffusers counts them from 0, so step t is t - 1.
        times = [self.t * steps_left // self.steps - 1 for steps_left in range(self.steps, 0, -1)]
        return Preprocessed(_Sampler(unet, {time: float(alpha_bars[time]) for time in times}), model)

    def _wrong_shape_message(self, made_for: Shape, shape: Shape) -> str:
        """Tells the user that the diffusion model was trained on images of another shape than the data's."""
        expected = "x".join(map(str, made_for))
        found = "x".join(map(str, shape))
        return f"{self.model} was made for images of {expected}, and these are {found}. Give diffpure@model=NAME"


class _Sampler(nn.Module):
    """DiffPure's purifier: forward diffusion in one jump, and then DDPM's reverse steps.

    Args:
        unet: The network that predicts the noise in an image.
        signals: DDPM's alpha-bar, the image's share of the variance, at each time to visit, from the noisiest.
    """

    def __init__(self, unet: nn.Module, signals: dict[int, float]) -> None:
        """Sets up DiffPure's purifier around a `unet` that predicts the noise in an image.

        `signals` maps each diffusion time to visit, from the noisiest, to DDPM's alpha-bar at that time.
        """
        super().__init__()
        self.unet = unet
        self.signals = signals

    def forward(self, images: Tensor) -> Tensor:
        """DiffPure: adds diffusion noise to [0, 1] images, and denoises them in steps. The DDPM works in [-1, 1]."""
        alpha_bars = [*self.signals.values(), 1.0]  # 1 is the clean image
        noisiest = alpha_bars[0]
        x: Tensor = noisiest**0.5 * (2 * images - 1) + (1 - noisiest) ** 0.5 * torch.randn_like(images)
        for time, (alpha_bar, next_alpha_bar) in zip(self.signals, pairwise(alpha_bars), strict=True):
            if len(self.signals) > 1:
                # So that only one step's activations are held at a time.
                noise = checkpoint(self._predict_noise, x, time, use_reentrant=False)
            else:
                noise = self._predict_noise(x, time)
            clean_estimate = ((x - (1 - alpha_bar) ** 0.5 * noise) / alpha_bar**0.5).clamp(-1, 1)
            # The mean of the posterior at the next time, given x and the clean image (Ho et al. 2020).
            beta = 1 - alpha_bar / next_alpha_bar
            clean_weight = next_alpha_bar**0.5 * beta
            noisy_weight = (1 - beta) ** 0.5 * (1 - next_alpha_bar)
            x = (clean_weight * clean_estimate + noisy_weight * x) / (1 - alpha_bar)
            if next_alpha_bar < 1:
                # The posterior's variance. With long steps, DDPM's larger one leaves noise in the result.
                variance = beta * (1 - next_alpha_bar) / (1 - alpha_bar)
                x = x + variance**0.5 * torch.randn_like(images)
        return ((x + 1) / 2).contiguous()

    def _predict_noise(self, x: Tensor, time: int) -> Tensor:
        """The diffusion model's estimate of the noise in `x` at step `time`, for a denoising step of DiffPure."""
        noise: Tensor = self.unet(x, time).sample
        return noise


def _load_ddpm(name: str) -> tuple[Any, Tensor]:
    """Loads DiffPure's diffusion model from the hub or a folder: its U-Net, and its alpha-bar at every time.

    The result is cached. The files' modification times are in the key, so a changed folder is loaded afresh.
    """
    files = sorted(file for file in Path(name).rglob("*") if file.is_file())
    file_times = tuple((file.absolute(), file.stat().st_mtime_ns) for file in files)
    return _load_ddpm_cached(name, file_times)


@lru_cache(maxsize=1)
def _load_ddpm_cached(name: str, file_times: object) -> tuple[Any, Tensor]:
    """Reads a DDPM's frozen U-Net and its alpha-bars with diffusers. `file_times` serves only as the cache's key."""
    # Building the network draws random weights, which mustn't shift the seeded generator.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        import diffusers

        # Typed as Any, so that the type checker leaves the calls below alone.
        library: Any = diffusers
        library.logging.set_verbosity_error()
        try:
            scheduler = library.DDPMScheduler.from_pretrained(name, subfolder="scheduler")
            unet_folder = "unet"
        except OSError:  # older pipelines keep everything in one folder
            scheduler = library.DDPMScheduler.from_pretrained(name)
            unet_folder = None
        unet = library.UNet2DModel.from_pretrained(name, subfolder=unet_folder, low_cpu_mem_usage=False)
    # Our sampler takes the output for the noise. More output channels would mean a learned variance too.
    if scheduler.config.prediction_type != "epsilon" or unet.config.in_channels != unet.config.out_channels:
        raise ValueError("only models that predict the noise alone are supported")
    unet = unet.requires_grad_(False).eval().to(memory_format=torch.channels_last)
    return unet, scheduler.alphas_cumprod
