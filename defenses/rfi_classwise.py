"""The variant of RFI that gives each class a subspace of its own."""

from dataclasses import dataclass
from typing import ClassVar

import torch.nn.functional as F
from torch import nn

from defenses.base import Model, State, Train, with_head_weight
from defenses.rfi import training_spectrum


@dataclass(frozen=True)
class RfiClasswise:
    """Projects each class's weights on that class's own most robust direction.

    This is the class-wise variant of RFI (Singh et al., arXiv 2307.11672v1, appendix A.3).
    """

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def fit(self, model: Model, train: Train) -> State:
        """Class-wise Robust Feature Inference: projects each class's last-layer weights w on its most robust direction.

        That is the top eigenvector of (w w'S + S w w') / 2, S being the training features' covariance. The matrix has
        one positive eigenvalue, whose eigenvector bisects w and S w, so no class needs a decomposition of its own. The
        next eigenvectors are orthogonal to w, so the paper's K plays no part.
        """
        spectrum = training_spectrum(train)
        weight = model.head.weight.double()
        weight_times_covariance = (weight @ spectrum["vectors"] * spectrum["values"]) @ spectrum["vectors"].T
        bisector = F.normalize(F.normalize(weight) + F.normalize(weight_times_covariance))
        projected = (weight * bisector).sum(1, keepdim=True) * bisector
        return {"weight": projected.float()}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, whose last layer has the weights that `fit` projected on robust features."""
        return with_head_weight(model, state["weight"])
