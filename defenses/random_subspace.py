from dataclasses import dataclass
from typing import ClassVar

import torch

from defenses.base import Model, State, Train
from defenses.rfi import Rfi


@dataclass(frozen=True)
class RandomSubspace(Rfi):
    """A control for RFI: projects the last layer on a random subspace of the rank that RFI keeps."""

    version: ClassVar = 1

    def fit(self, model: Model, train: Train) -> State:
        rfi = super().fit(model, train)
        weight = model.head.weight
        basis = torch.linalg.qr(torch.randn(weight.shape[1], int(rfi["rank"]))).Q.to(weight.device)
        return {"weight": weight @ basis @ basis.T, "k": rfi["k"], "rank": rfi["rank"]}
