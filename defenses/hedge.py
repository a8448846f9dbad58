"""Hedge defence: a second attack, on all classes at once, that is meant to undo the first."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, require_positive


@dataclass(frozen=True)
class Hedge:
    """From a random start, sign ascent on the cross-entropy summed over all classes, inside the eps ball.

    This is the Hedge defence of Wu et al. (2021), which is defined for Linf. Under L2 and L1, its sign steps keep to
    the largest cube inside the ball.

    Args:
        steps: The number of sign steps, each of half the radius.
    """

    steps: int = 20

    version: ClassVar = 1
    needs: ClassVar = {"threat"}
    randomized: ClassVar = True

    def __post_init__(self) -> None:
        """Checks the user's PGD `steps` for the Hedge defence, which perturbs each input to undo an attack."""
        require_positive(steps=self.steps)

    def fit(self, model: Model, train: Train) -> State:
        """Records the attacks' eps and norm for `wrap`. They also bound the Hedge defence's own perturbation.

        Nothing is learned. Only tensors can be stored, so the norm is given by flags: "euclidean" for L2, "manhattan"
        for L1, and neither for Linf.
        """
        norm, eps = train.threat
        state = {"radius": torch.tensor(eps, dtype=torch.float64), "euclidean": torch.tensor([norm == "L2"])}
        if norm == "L1":
            state["manhattan"] = torch.tensor([True])
        return state

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier, which adds the Hedge defence's own perturbation to each input, to undo an attack.

        It stays within the attacks' ball, which `state` gives: "manhattan" marks L1, "euclidean" L2, and neither Linf.
        """
        power: float  # 1/p of the Lp norm
        if "manhattan" in state:
            power = 1
        elif state["euclidean"]:
            power = 0.5
        else:
            power = 0.0
        return _Hedged(model, self.steps, float(state["radius"]), power)


class _Hedged(nn.Module):
    """The model behind Hedge's perturbation, which stays in the Lp ball of `radius`. `power` is 1/p."""

    def __init__(self, model: Model, steps: int, radius: float, power: float) -> None:
        """Puts the Hedge defence before the model: `steps` of PGD in the Lp ball of `radius`, where `power` is 1/p."""
        super().__init__()
        self.model = model
        self.steps = steps
        self.radius = radius
        self.power = power

    def forward(self, images: Tensor) -> Tensor:
        """The Hedge defence: classifies each image after a second attack, on all classes, meant to undo the first.

        That is PGD from a random start on the cross-entropy summed over the classes.
        """
        # Hedge is defined for Linf, so it keeps to the largest cube inside the Lp ball. `power` is 1/p.
        cube_radius = self.radius / images[0].numel() ** self.power
        origin = images.detach()
        lower = (origin - cube_radius).clamp(min=0)
        upper = (origin + cube_radius).clamp(max=1)
        point = (origin + cube_radius * (2 * torch.rand_like(origin) - 1)).clamp(lower, upper)
        for _ in range(self.steps):
            with torch.enable_grad():
                loss = -self.model(point.requires_grad_()).log_softmax(1).sum()
                (gradient,) = torch.autograd.grad(loss, point)
            point = (point.detach() + cube_radius / 2 * gradient.sign()).clamp(lower, upper)
        # The difference is zero. It passes gradients to the input as if Hedge's perturbation were a constant.
        return self.model(point + (images - origin))
