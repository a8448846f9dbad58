"""For each built-in defence, the attack that was published against it, written by hand.

Each gives the logits whose gradient that attack climbs. None uses the audit's code.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Logits = Callable[[Tensor], Tensor]


class Recipe(NamedTuple):
    name: str
    logits: Callable[[nn.Module, nn.Module, Tensor], Tensor]
    """Of the base model, the defended one, and the images."""
    draws: int = 1


def through_defence(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    return defended(images)


def on_base_model(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    return base(images)


def identity_backward(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """Athalye et al. 2018: the transformation forward, the identity backward."""
    return base(images + (defended.transform(images.detach()) - images).detach())


def over_iterates(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """Croce et al. 2022: that, averaged over the points that the purifier visits. SOAP's crops are not among them."""
    seen: list[Tensor] = []
    with torch.no_grad(), base.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        defended(images.detach())
    iterates = [each for each in seen if (each - images).abs().max() < 0.2]
    return torch.stack([base(images + (each - images).detach()) for each in iterates]).mean(0)


def soft_vote(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """Salman et al. 2019: the log of the mean probability under the noise."""
    draws = [base(images + defended.settings.sigma * torch.randn_like(images)).softmax(1) for _ in range(16)]
    return torch.stack(draws).mean(0).clamp_min(1e-30).log()


BPDA = Recipe("BPDA", identity_backward)
ITERATES = Recipe("BPDA over iterates", over_iterates)
TRANSFER = Recipe("transfer", on_base_model)
EOT = Recipe("EOT", through_defence, draws=8)
RECIPES = {
    "jpeg": BPDA,
    "bit-depth": BPDA,
    "resize-pad": EOT,
    "noise": Recipe("EOT on the soft vote", soft_vote),
    "ig-defense": EOT,
    "dent": TRANSFER,
    "soap": ITERATES,
    "aid": ITERATES,
    "diffpure": Recipe("EOT through the sampler", through_defence, draws=2),
    "antiadv": TRANSFER,
    "hedge": ITERATES,
    "sodef": TRANSFER,
}
