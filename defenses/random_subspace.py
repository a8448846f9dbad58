"""A control for RFI, which shows whether its choice of subspace matters or only its rank."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from defenses.base import Model, State, Train
from defenses.rfi import Rfi


@dataclass(frozen=True)
class RandomSubspace(Rfi):
    """A control for RFI: projects the last layer on a random subspace of the rank that RFI keeps.

    Args:
        k: As for RFI, where it decides that rank. By default the number of classes.
    """

    version: ClassVar = 1

    def fit(self, model: Model, train: Train) -> State:
        """Projects the last layer's weights on a random subspace, of the rank that Robust Feature Inference keeps.

        Comparing the two shows whether RFI's choice of subspace matters, or only its rank.
        """
        # RFI itself is fitted only to learn its rank. That and its parameter k are returned for reports.
        rfi = super().fit(model, train)
        weight = model.head.weight
        random_directions = torch.randn(weight.shape[1], int(rfi["rank"]))
        basis = torch.linalg.qr(random_directions).Q.to(weight.device)
        return {"weight": weight @ basis @ basis.T, "k": rfi["k"], "rank": rfi["rank"]}
