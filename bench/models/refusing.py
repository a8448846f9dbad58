"""A detector's last column, in the one form that the judge and the attacks read."""

import torch
from torch import Tensor, nn

from attacks.threats.criterion import refusal
from bench.errors import InputError


class Refusing(nn.Module):
    """Keeps every answer. A last column of ±1e9 or ±inf is brought near the others, which it would drown."""

    def __init__(self, detector: nn.Module, classes: int, is_stand_in: bool = False) -> None:
        super().__init__()
        self.detector, self.classes, self.is_stand_in = detector, classes, is_stand_in

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.detector(images)
        shape = tuple(getattr(outputs, "shape", ()))
        if self.is_stand_in and shape[1:] == (self.classes,):
            return torch.cat([outputs, outputs.amax(1, keepdim=True) - 1], 1)
        if shape[1:] != (self.classes + 1,):
            raise InputError(
                f"it declares `rejects`, so it must return {self.classes + 1} columns, the {self.classes} classes' and "
                f"then the refusal's, but it returns shape {shape}"
            )
        logits, lead = outputs[:, :-1], refusal(outputs).clamp(-1e9, 1e9).asinh()
        return torch.cat([logits, (logits.amax(1) + lead)[:, None]], 1)
