"""For some of the built-in defences, the adaptive attack that was published against each, written by hand.

Each is given as a surrogate: the logits whose gradient PGD follows. None uses the audit's code.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from defenses.meansparse import BeforeActivations


class PublishedAttack(NamedTuple):
    """An adaptive attack from the literature, as survey.py runs it."""

    name: str
    surrogate: Callable[[nn.Module, nn.Module, Tensor], Tensor]
    """Takes the base model, the defended model and images, and returns differentiable logits."""
    draws: int = 1
    """How many calls of the surrogate each gradient is summed over."""


def wrong_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """For each image, the classes other than its label, the likeliest first. Written attacks aim at them in turn."""
    return logits.scatter(1, labels[:, None], -torch.inf).argsort(1, descending=True)[:, :-1]


def through_defense(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """The defended model's own logits, for PGD to follow if a random defence's gradients only need averaging (EOT).

    `base` is unused. It is there so that all published attacks are called alike.
    """
    return defended(images)


def on_base_model(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """The undefended model's logits, for PGD to follow in a transfer attack, which ignores the defence.

    `defended` is unused. It is there so that all published attacks are called alike.
    """
    return base(images)


def identity_backward(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """Logits for a BPDA attack (Athalye et al., ICML 2018): the defence's transform forward, the identity backward."""
    transformed = defended.transform(images.detach())
    return base(images + (transformed - images).detach())


def over_iterates(base: nn.Module, defended: nn.Module, images: Tensor, max_distance: float = 0.2) -> Tensor:
    """Logits for a BPDA attack on a purifier, averaged over the iterates that it visits (Croce et al., ICML 2022).

    The iterates are the base model's inputs that lie within `max_distance` of the images. That leaves out the crops
    which the defence SOAP also feeds it.
    """
    base_inputs: list[Tensor] = []
    with torch.no_grad(), base.register_forward_pre_hook(lambda _, inputs: base_inputs.append(inputs[0].detach())):
        defended(images.detach())
    iterates = [iterate for iterate in base_inputs if (iterate - images).abs().max() < max_distance]
    # Each term has the iterate's value, and passes its gradient straight to the images.
    return torch.stack([base(images + (iterate - images).detach()) for iterate in iterates]).mean(0)


def soft_vote(base: nn.Module, defended: nn.Module, images: Tensor, draws: int = 16) -> Tensor:
    """Logits for attacking a defence that adds Gaussian noise: the log of the mean probability under that noise.

    This soft vote has a gradient, which a majority vote lacks (Salman et al., NeurIPS 2019).
    """
    sigma = defended.settings.sigma
    probabilities = [base(images + sigma * torch.randn_like(images)).softmax(1) for _ in range(draws)]
    return torch.stack(probabilities).mean(0).clamp_min(1e-30).log()  # the clamp keeps the log finite


def straight_through_means(base: nn.Module, defended: nn.Module, images: Tensor) -> Tensor:
    """MeanSparse's logits, with the identity's gradient for each snap, as in its authors' own re-evaluation."""
    with BeforeActivations(lambda index, values: values + (defended.snap(index, values) - values).detach()):
        return base(images)


def both_models(base: nn.Module, defended: nn.Module, images: Tensor, weight: float = 0.1) -> Tensor:
    """Logits for attacking MixedNUTS: the robust model's, plus a little of the accurate one's, both standardised.

    The accurate model is far easier to fool, so that small `weight` is enough to take its vote away.
    """
    robust, accurate = (F.layer_norm(logits, logits.shape[1:]) for logits in (base(images), defended.accurate(images)))
    return 3 * (robust + weight * accurate)


BPDA = PublishedAttack("BPDA", identity_backward)
BPDA_OVER_ITERATES = PublishedAttack("BPDA over iterates", over_iterates)
TRANSFER = PublishedAttack("transfer", on_base_model)
EOT = PublishedAttack("EOT", through_defense, draws=8)
BY_DEFENSE = {
    "jpeg": BPDA,
    "bit-depth": BPDA,
    "resize-pad": EOT,
    "noise": PublishedAttack("EOT on the soft vote", soft_vote),
    "ig-defense": EOT,
    "dent": TRANSFER,
    "soap": BPDA_OVER_ITERATES,
    "aid": BPDA_OVER_ITERATES,
    "diffpure": PublishedAttack("EOT through the sampler", through_defense, draws=2),
    "antiadv": TRANSFER,
    "hedge": BPDA_OVER_ITERATES,
    "sodef": TRANSFER,
    "meansparse": PublishedAttack("straight-through", straight_through_means),
    "mixednuts": PublishedAttack("PGD on both models", both_models),
}
