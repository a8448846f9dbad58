"""The class-wise variant of RFI (Singh et al., arXiv 2307.11672v1, appendix A.3)."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import nn

from defenses.base import Model, State, Train, with_head_weight
from defenses.rfi import training_spectrum


@dataclass(frozen=True)
class RfiClasswise:
    """Projects each class's weights on that class's own most robust direction."""

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def fit(self, model: Model, train: Train) -> State:
        spectrum = training_spectrum(train)
        weight = model.head.weight.double()
        stretched = (weight @ spectrum["vectors"] * spectrum["values"]) @ spectrum["vectors"].T
        # B = (w w'S + S w w') / 2 has one positive eigenvalue, along the bisector of w and S w.
        # The next eigenvectors are orthogonal to w, so K plays no part.
        top = F.normalize(F.normalize(weight) + F.normalize(stretched))
        return {"weight": ((weight * top).sum(1, keepdim=True) * top).float()}

    def wrap(self, model: Model, state: State) -> nn.Module:
        return with_head_weight(model, state["weight"])
