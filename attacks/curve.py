"""The attack behind `--curve`."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from attacks.audit import ranking
from attacks.base import Attack, Context
from attacks.search.radius import RadiusSearch
from attacks.target import Target


@dataclass(frozen=True)
class Smallest:
    """Searches for each image's smallest adversarial perturbation, which gives the accuracy at every eps."""

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar = (300, 270)

    def stages(self) -> dict[str, Attack]:
        """Has the results of this search for the smallest perturbation stored and reported under the name "curve".

        They give the curve of accuracy against eps. Without this method, the attack's own name would be used.
        """
        return {"curve": self}

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Each image's nearest adversarial example within eps, or else the point that came closest to being one.

        Their distances give the curve of accuracy against eps.
        """
        # Earlier tests found that the defence masks its gradients, or it is a detector.
        if model.misleading:
            model = _with_best_surrogate(model, images, context)
        return RadiusSearch(model, images, labels, context).run()


def _with_best_surrogate(model: Target, images: Tensor, context: Context) -> Target:
    """Replaces a model whose gradients mislead by a differentiable stand-in, for a gradient attack to search on.

    The stand-in is that of the adaptive attack that does best in a trial on `images`. If none works, the model is
    returned as it is.
    """
    attack = ranking.best_attack(model, images, context)
    if attack is None:
        return model
    surrogate = attack.surrogate_for(images, context)
    if surrogate is None:  # the attack doesn't apply to this defence
        return model
    # Of the PGD search that this sets up, only its model is needed: the stand-in, with batching and EOT.
    return attack.pgd_for(surrogate.outputs, model, context).surrogate
