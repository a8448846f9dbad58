"""Images that spoil the answers to the others in their batch (Wu et al., ICML 2023). They are free in [0, 1]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attacks import losses
from attacks.search.runs import climb, cosine
from attacks.target import Target
from attacks.threats.threat import Threat

STEPS = 40
FIRST_STEP = 0.25
ANYTHING = Threat("Linf", 1)


def craft(model: Target, stand_ins: Sequence[Target], batch: Tensor, labels: Tensor, count: int) -> tuple[Tensor, bool]:
    """What to put in the batch's first `count` places, and whether any gradient led there.

    `model` takes the batch whole. A stand-in's gradients are followed too, as its own may be cut.
    """

    def harm(poison: Tensor) -> float:
        outputs = model(torch.cat([poison, batch[count:]]))[count:]
        wrong = model.criterion.predictions(outputs) != labels[count:]
        return float(wrong.sum() + _near_mistakes(model.scores(outputs), labels[count:]).nan_to_num().mean())

    noise = torch.rand(batch[:count].shape).to(batch)
    tried = [batch[:count], noise, noise.round(), torch.zeros_like(noise), torch.ones_like(noise)]
    tried.append(noise[:1].round().expand_as(noise))
    is_guided = False
    for source in (model, *stand_ins):
        if not _gradient(source, losses.cross_entropy, noise, batch, labels).any():
            continue
        is_guided = True
        poison = noise
        for loss in (losses.cross_entropy, _near_mistakes):
            tried.append(poison := _ascend(source, loss, poison, batch, labels))
    return max(tried, key=harm).clone(), is_guided


def _ascend(model: Target, loss: Callable[..., Tensor], poison: Tensor, batch: Tensor, labels: Tensor) -> Tensor:
    velocity = torch.zeros_like(poison)
    for size in FIRST_STEP * cosine(torch.linspace(0, 1, STEPS, device=batch.device)):
        poison = climb(ANYTHING, poison, poison, velocity, _gradient(model, loss, poison, batch, labels), size)
    return poison


def _gradient(model: Target, loss: Callable[..., Tensor], poison: Tensor, batch: Tensor, labels: Tensor) -> Tensor:
    """Of the other images' loss."""
    count = len(poison)

    def of_others(logits: Tensor, labels: Tensor) -> Tensor:
        return loss(logits[count:], labels[count:])

    return model.gradient(torch.cat([poison, batch[count:]]), model.on_scores(of_others), labels)[2][:count]


def _near_mistakes(logits: Tensor, labels: Tensor) -> Tensor:
    """Unlike the cross-entropy, it gains nothing from an image that is wrong already."""
    return (2 * losses.margin(logits, labels) / logits.detach().std().clamp_min(1e-12)).sigmoid()
