"""SODEF (Kang et al., NeurIPS 2021): a neural ODE with stable equilibria between the features and the logits."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchdiffeq import odeint

from defenses.base import Model, NewHead, State, Train, UnsuitedError, require_positive

END_TIME = 5.0
STEP = 0.25
# The published epochs suit 50,000 images. In each phase, a smaller set is repeated to make an epoch this long.
MIN_EPOCH_IMAGES = {"reduction": 50_000, "stability": 10_000, "output": 5_000}


@dataclass(frozen=True)
class Sodef:
    """SODEF: a stable neural ODE head, trained on the frozen model's features."""

    dim: int | None = None
    """Default: 64, or 128 for 100 classes, and never more than the features' width."""
    solver: Literal["rk4", "dopri5"] = "rk4"

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def __post_init__(self) -> None:
        require_positive(dim=self.dim)

    def fit(self, model: Model, train: Train) -> State:
        classes, width = model.head.weight.shape
        dim = min(self.dim or max(64, 2 ** math.ceil(math.log2(classes))), width)
        if dim < classes - 1:
            raise UnsuitedError(
                f"SODEF needs {classes - 1} dimensions for {classes} classes, and has {dim}: it sends each class to a "
                f"corner of a simplex, by an orthogonal map of the model's {width} features"
            )
        features = train.features
        labels = train.labels.to(features.device)
        anchors = _simplex(classes, dim).to(features.device)
        # A caller's own `train` may have no progress bar.
        epochs = partial(_batches, len(labels), getattr(train, "progress", lambda steps, name: steps))
        reduction = _train_reduction(features, labels, anchors, epochs)
        reduced = features @ reduction.T
        flow = _train_stability(reduced, epochs)
        output = _train_output(reduced, labels, flow, model.head(features), epochs)
        return {
            "reduction": reduction,
            "flow_weight": flow.weight,
            "flow_bias": flow.bias,
            "weight": output.weight,
            "bias": output.bias,
            "dim": torch.tensor(dim),
            "max_jacobian_diagonal": flow.jacobian_diagonal(reduced).max(),
        }

    def wrap(self, model: Model, state: State) -> nn.Module:
        return NewHead(model, _Head(state, self.solver))


class Flow(nn.Module):
    """dz/dt = sin(-(Wz + b))."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, time: Tensor | None, state: Tensor) -> Tensor:
        return torch.sin(-F.linear(state, self.weight, self.bias))

    def jacobian_diagonal(self, state: Tensor) -> Tensor:
        return -torch.cos(F.linear(state, self.weight, self.bias)) * self.weight.diagonal()

    def solve(self, start: Tensor, solver: str) -> Tensor:
        times = start.new_tensor([0.0, END_TIME])
        if solver == "dopri5":
            # Not the published adjoint: run backward, a stable flow diverges, and its gradients are noise.
            # A fixed first step keeps direct gradients from leaking between images.
            path: Tensor = odeint(self, start, times, rtol=1e-3, atol=1e-3, options={"first_step": STEP})
        else:
            # Without step_size, rk4 silently takes one step.
            path = odeint(self, start, times, method="rk4", options={"step_size": STEP})
        return path[-1]

    def solve_lean(self, state: Tensor) -> Tensor:
        """torchdiffeq's rk4 (the 3/8 rule) without its bookkeeping, which outweighs a problem this small."""
        weight = -self.weight.T
        bias = -self.bias
        for _ in range(round(END_TIME / STEP)):
            inner = torch.addmm(bias, state, weight)
            k1 = inner.sin()
            k2 = torch.addmm(inner, k1, weight, alpha=STEP / 3).sin()
            k3 = torch.addmm(inner, k2.sub(k1, alpha=1 / 3), weight, alpha=STEP).sin()
            k4 = torch.addmm(inner, k1 - k2 + k3, weight, alpha=STEP).sin()
            state = state.add((k1 + k4).add_(k2 + k3, alpha=3), alpha=STEP / 8)
        return state


class _Head(nn.Module):
    def __init__(self, state: State, solver: str) -> None:
        super().__init__()
        self.flow = Flow(state["flow_weight"], state["flow_bias"]).requires_grad_(False)
        self.reduction, self.weight, self.bias = (nn.Buffer(state[name]) for name in ("reduction", "weight", "bias"))
        self.solver = solver

    def forward(self, features: Tensor) -> Tensor:
        start = F.linear(features, self.reduction)
        end = self.flow.solve_lean(start) if self.solver == "rk4" else self.flow.solve(start, self.solver)
        return F.linear(end, self.weight, self.bias)


_Epochs = Callable[..., tuple[Iterable[Tensor], int]]
_adam = partial(torch.optim.Adam, amsgrad=True)


def _simplex(classes: int, dim: int) -> Tensor:
    """Unit rows that are as far apart as they can be, in a random orientation."""
    corners = torch.linalg.qr(torch.eye(classes) - 1 / classes).Q[:, : classes - 1]
    return F.normalize(corners @ torch.linalg.qr(torch.randn(dim, classes - 1)).Q.T)


def _train_reduction(features: Tensor, labels: Tensor, anchors: Tensor, epochs: _Epochs) -> Tensor:
    """Phase 1: an orthogonal map that sends each class toward its corner of the simplex."""
    free = nn.Parameter(torch.randn(features.shape[1], anchors.shape[1]).to(features.device))

    def orthogonal() -> Tensor:
        basis, triangle = torch.linalg.qr(free)
        # QR may flip a column's sign from one step to the next.
        rows: Tensor = (basis * triangle.diagonal().sign()).T
        return rows

    _minimise(
        lambda rows: F.cross_entropy(features[rows] @ (anchors @ orthogonal()).T, labels[rows]),
        _adam([free], lr=0.1, eps=1e-2),
        *epochs("reduction", size=128, epochs=4),
    )
    return orthogonal().detach()


def _train_stability(reduced: Tensor, epochs: _Epochs) -> Flow:
    """Phase 2: makes each training feature an equilibrium, with a negative Jacobian diagonal."""
    # From zero, every unit starts in the stable trough of its sine; from random, large features strand some in others.
    dim = reduced.shape[1]
    flow = Flow(reduced.new_zeros(dim, dim), reduced.new_zeros(dim))

    def loss(rows: Tensor) -> Tensor:
        batch = reduced[rows]
        drift: Tensor = (50 * flow(None, batch)).square().mean()
        return 0.1 * drift + 10 * (flow.jacobian_diagonal(batch) + 1).exp().mean()

    _minimise(loss, _adam(flow.parameters(), lr=1e-2, eps=1e-3), *epochs("stability", size=32, epochs=20))
    return flow


def _train_output(reduced: Tensor, labels: Tensor, flow: Flow, base_logits: Tensor, epochs: _Epochs) -> nn.Linear:
    """Phase 3: the last layer, and a light touch on the flow, through the solver."""
    output = _imitate(flow, reduced, base_logits)
    groups = [
        {"params": output.parameters(), "lr": 1e-2, "eps": 1e-4},
        {"params": flow.parameters(), "lr": 1e-5, "eps": 1e-6},
    ]
    _minimise(
        lambda rows: F.cross_entropy(output(flow.solve(reduced[rows], "rk4")), labels[rows]),
        _adam(groups),
        *epochs("output", size=128, epochs=10),
    )
    return output


@torch.no_grad()
def _imitate(flow: Flow, reduced: Tensor, base_logits: Tensor) -> nn.Linear:
    """The last layer starts as the least-squares match to the model's own logits: from random, it ends worse."""
    inputs = F.pad(flow.solve_lean(reduced), (0, 1), value=1).double()
    gram = inputs.T @ inputs
    ridge = 1e-6 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
    solution = torch.linalg.solve(gram + ridge, inputs.T @ base_logits.double()).float()
    output = nn.Linear(reduced.shape[1], base_logits.shape[1], device="meta")
    output.weight = nn.Parameter(solution[:-1].T.contiguous())
    output.bias = nn.Parameter(solution[-1].clone())
    return output


def _batches(
    images: int, progress: Callable[[list[Tensor], str], Iterable[Tensor]], phase: str, size: int, epochs: int
) -> tuple[Iterable[Tensor], int]:
    """The rows of each step, and the number of steps."""
    steps = epochs * math.ceil(max(images, MIN_EPOCH_IMAGES[phase]) / size)
    batches: list[Tensor] = []
    while len(batches) < steps:
        batches += torch.randperm(images).split(size)
    return progress(batches[:steps], f"steps of the {phase} phase"), steps


def _minimise(
    loss: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, batches: Iterable[Tensor], steps: int
) -> None:
    """Ends at the mean of the last quarter's iterates: at a constant rate, any single one is noisy."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    means = [parameter.detach().clone() for parameter in parameters]
    first = 3 * steps // 4
    for step, rows in enumerate(batches):
        optimizer.zero_grad()
        with torch.enable_grad():
            torch.autograd.backward(loss(rows))
        optimizer.step()
        if step >= first:
            for mean, parameter in zip(means, parameters, strict=True):
                mean.lerp_(parameter.detach(), 1 / (step - first + 1))
    for mean, parameter in zip(means, parameters, strict=True):
        parameter.data = mean
