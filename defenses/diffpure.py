"""DiffPure (Nie et al., ICML 2022), with a DDPM from diffusers.

They solve a score model's reverse SDE in 100 steps. We take `steps` steps of the DDPM sampler, and one step is the
one-shot denoiser of Carlini et al. (ICLR 2023). Gradients go through the sampler itself, by checkpointing.
"""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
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
    """Adds the noise of diffusion step t, and denoises with a diffusion model."""

    t: int = 100
    steps: int = 10
    model: str = CIFAR_MODEL
    """A name on the model hub, or a folder that diffusers saved."""

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(t=self.t, steps=self.steps)
        if self.steps > self.t:
            raise ValueError("steps can't be more than t")

    def unsuited(self, model: Model, shape: Shape) -> str | None:
        # The default's shape is known, so that other data is refused with no download.
        if self.model == CIFAR_MODEL and shape != CIFAR_SHAPE:
            return self._wrong_shape(CIFAR_SHAPE, shape)
        if find_spec("diffusers") is None:
            return "it needs diffusers: pip install 'defense-bench[diffusion]'"
        try:
            unet, signal = self._load()
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:120]
            return f"{self.model} doesn't load ({cause}). Give diffpure@model=FOLDER, a copy of a DDPM from the hub"
        size = unet.config.sample_size
        made_for = unet.config.in_channels, *((size, size) if isinstance(size, int) else size)
        if self.t > len(signal):
            return f"t is {self.t}, and {self.model} has {len(signal)} steps"
        return None if shape == made_for else self._wrong_shape(made_for, shape)

    def fit(self, model: Model, train: Train) -> State:
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        unet, signal = self._load()
        times = [self.t * (self.steps - step) // self.steps - 1 for step in range(self.steps)]
        return Preprocessed(_Sampler(unet, {time: float(signal[time]) for time in times}), model)

    def _load(self) -> tuple[Any, Tensor]:
        files = sorted(file for file in Path(self.model).rglob("*") if file.is_file())
        return _load(self.model, tuple((file.absolute(), file.stat().st_mtime_ns) for file in files))

    def _wrong_shape(self, made_for: tuple[int, ...], shape: Shape) -> str:
        sizes = ["x".join(map(str, each)) for each in (made_for, shape)]
        return f"{self.model} was made for images of {sizes[0]}, and these are {sizes[1]}. Give diffpure@model=NAME"


class _Sampler(nn.Module):
    def __init__(self, unet: nn.Module, signals: dict[int, float]) -> None:
        """`signals` has the image's share of the variance at each time visited, from the noisiest."""
        super().__init__()
        self.unet = unet
        self.signals = signals

    def forward(self, images: Tensor) -> Tensor:
        levels = [*self.signals.values(), 1.0]
        x: Tensor = levels[0] ** 0.5 * (2 * images - 1) + (1 - levels[0]) ** 0.5 * torch.randn_like(images)
        for time, now, then in zip(self.signals, levels, levels[1:], strict=False):
            # Only one step's activations are held at a time.
            noise = (
                checkpoint(self._noise_in, x, time, use_reentrant=False) if len(levels) > 2 else self._noise_in(x, time)
            )
            clean = ((x - (1 - now) ** 0.5 * noise) / now**0.5).clamp(-1, 1)
            added = 1 - now / then
            x = (then**0.5 * added * clean + (1 - added) ** 0.5 * (1 - then) * x) / (1 - now)
            if then < 1:
                # The posterior's variance. With long steps, DDPM's larger one leaves noise in the result.
                x = x + (added * (1 - then) / (1 - now)) ** 0.5 * torch.randn_like(images)
        return ((x + 1) / 2).contiguous()

    def _noise_in(self, x: Tensor, time: int) -> Tensor:
        noise: Tensor = self.unet(x, time).sample
        return noise


@lru_cache(maxsize=1)
def _load(name: str, files: object) -> tuple[Any, Tensor]:
    """The network, and the signal at each time. New `files` load it afresh."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        import diffusers

        library: Any = diffusers
        library.logging.set_verbosity_error()
        try:
            scheduler = library.DDPMScheduler.from_pretrained(name, subfolder="scheduler")
            folder = "unet"
        except OSError:  # older pipelines keep everything in one folder
            scheduler = library.DDPMScheduler.from_pretrained(name)
            folder = None
        unet = library.UNet2DModel.from_pretrained(name, subfolder=folder, low_cpu_mem_usage=False)
    if scheduler.config.prediction_type != "epsilon" or unet.config.in_channels != unet.config.out_channels:
        raise ValueError("only models that predict the noise alone are supported")
    unet = unet.requires_grad_(False).eval().to(memory_format=torch.channels_last)
    return unet, scheduler.alphas_cumprod
