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
    """Where the model's own gradients can't be trusted, it follows the piece of the audit that does best in a trial."""

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    cost: ClassVar = (300, 270)

    def stages(self) -> dict[str, Attack]:
        return {"curve": self}

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        piece = ranking.best_piece(model, images, context) if model.misleading else None
        if piece and (routes := piece.routes_for(images, context)):
            model = piece.climber(routes(None), model, context).route
        return RadiusSearch(model, images, labels, context).run()
