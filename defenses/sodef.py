"""SODEF: a neural ODE with stable equilibria between the features and the logits."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam
from torchdiffeq import odeint, odeint_adjoint

from defenses.base import Model, NewHead, State, Train, UnsuitedError, require_positive

END_TIME = 5.0
"""The ODE is solved from time 0 to this."""

STEP = 0.25
"""The step of the rk4 solver, and the first step of dopri5."""

MIN_EPOCH_IMAGES = {"reduction": 50_000, "stability": 10_000, "output": 5_000}
"""The published epochs suit 50,000 images. In each phase, a smaller set is repeated to make an epoch this long."""


@dataclass(frozen=True)
class Sodef:
    """SODEF: a stable neural ODE head, trained on the frozen model's features.

    This is the head of Kang et al. (NeurIPS 2021): an orthogonal reduction of the features, an ODE that should pull
    perturbed features back to an equilibrium, and a linear layer. We train it on cached features, so without the
    authors' augmentation and mixup.

    Args:
        dim: The dimension of the ODE. By default 64, or 128 for 100 classes. It is never more than the features' width.
        solver: The ODE solver at test time. The authors' "dopri5" makes an image's logits depend on its batch.
            "adjoint" is "dopri5" with the authors' adjoint gradients, which mislead attacks.
    """

    dim: int | None = None
    solver: Literal["rk4", "dopri5", "adjoint"] = "rk4"

    version: ClassVar = 1
    needs: ClassVar = {"head", "train"}

    def __post_init__(self) -> None:
        """Checks the user's `dim`: the dimension of the neural ODE that the SODEF defence puts after the features."""
        require_positive(dim=self.dim)

    def fit(self, model: Model, train: Train) -> State:
        """Trains SODEF's head, a neural ODE that should pull perturbed features back, and returns its tensors.

        Its three phases train a reduction of the features, the ODE's stability, and the output layer.
        """
        classes, width = model.head.weight.shape
        dim = self._ode_dimension(classes, width)
        # The head is trained on the CPU: its steps are so small that a GPU would only wait for their launches.
        features = train.features.cpu()
        labels = train.labels
        # One point for each class, as far apart as can be, for the reduction to send that class's features toward.
        corners = _simplex_corners(classes, dim)
        reduction = _train_reduction(train, features, labels, corners)
        reduced = features @ reduction.T
        flow = _train_stability(train, reduced)
        output = _train_output(train, reduced, labels, flow, base_logits=model.head(train.features).cpu())
        state = {
            "reduction": reduction,
            "flow_weight": flow.weight,
            "flow_bias": flow.bias,
            "weight": output.weight,
            "bias": output.bias,
            # The last two are only for reports. A stable ODE has a negative Jacobian diagonal.
            "dim": torch.tensor(dim),
            "max_jacobian_diagonal": flow.jacobian_diagonal(reduced).max(),
        }
        return {name: tensor.to(train.features.device) for name, tensor in state.items()}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The defended classifier: the model with SODEF's trained neural ODE in place of its last layer."""
        return NewHead(model, _Head(state, self.solver))

    def _ode_dimension(self, classes: int, width: int) -> int:
        """The dimension of SODEF's ODE for a model with `width` features. Raises if it is too small for the classes.

        It is the user's `dim`, or else 64, or the next power of two that holds the classes. It is at most `width`.
        """
        next_power_of_two: int = 2 ** math.ceil(math.log2(classes))
        wanted = max(64, next_power_of_two) if self.dim is None else self.dim
        dim = min(wanted, width)
        if dim < classes - 1:
            raise UnsuitedError(
                f"SODEF needs {classes - 1} dimensions for {classes} classes, and has {dim}: it sends each class to a "
                f"corner of a simplex, by an orthogonal map of the model's {width} features"
            )
        return dim


class Flow(nn.Module):
    """SODEF's ODE, dz/dt = sin(-(Wz + b)), with `weight` W and `bias` b."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        """Builds SODEF's neural ODE, dz/dt = sin(-(Wz + b)), with a trainable `weight` W and `bias` b."""
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, time: Tensor | None, state: Tensor) -> Tensor:
        """The derivative dz/dt of SODEF's neural ODE at `state`. torchdiffeq also passes the time, unused."""
        return torch.sin(-F.linear(state, self.weight, self.bias))

    def jacobian_diagonal(self, state: Tensor) -> Tensor:
        """The diagonal of the ODE's Jacobian at each row of `state`, in closed form.

        SODEF's training pushes it below zero, so that the flow pulls perturbed features back.
        """
        return -torch.cos(F.linear(state, self.weight, self.bias)) * self.weight.diagonal()

    def solve_dopri5(self, start: Tensor, adjoint: bool = False) -> Tensor:
        """Runs SODEF's neural ODE from `start` until `END_TIME`, by the authors' adaptive solver.

        Gradients go through the solver's steps, unless `adjoint` asks for the authors' adjoint method. That solves the
        ODE backward, where a stable flow diverges, so its gradients are mostly noise.
        """
        times = start.new_tensor([0.0, END_TIME])
        solve = partial(odeint_adjoint, adjoint_options={}) if adjoint else odeint
        # The first step is fixed, as one that is chosen from the whole batch lets gradients leak between images.
        path: Tensor = solve(self, start, times, rtol=1e-3, atol=1e-3, options={"first_step": STEP})
        return path[-1]

    def solve_rk4(self, state: Tensor) -> Tensor:
        """Runs SODEF's neural ODE from `state` to `END_TIME`, by the Runge-Kutta 3/8 rule in fused operations.

        This is torchdiffeq's "rk4" without its bookkeeping, which takes longer than a problem this small.
        """
        weight = -self.weight.T
        bias = -self.bias
        for _ in range(round(END_TIME / STEP)):
            # The sine's argument is linear in the state, so each stage only adds its own offset to it.
            argument = torch.addmm(bias, state, weight)
            k1 = argument.sin()
            k2 = torch.addmm(argument, k1, weight, alpha=STEP / 3).sin()
            k3 = torch.addmm(argument, k2.sub(k1, alpha=1 / 3), weight, alpha=STEP).sin()
            k4 = torch.addmm(argument, k1 - k2 + k3, weight, alpha=STEP).sin()
            state = state.add((k1 + k4).add_(k2 + k3, alpha=3), alpha=STEP / 8)
        return state


class _Head(nn.Module):
    """SODEF's trained head, built from what `Sodef.fit` returned."""

    def __init__(self, state: State, solver: str) -> None:
        """Builds SODEF's new last layer from its trained `state`: a reduction, a neural ODE and a linear layer."""
        super().__init__()
        self.flow = Flow(state["flow_weight"], state["flow_bias"]).requires_grad_(False)
        self.reduction = nn.Buffer(state["reduction"])
        self.weight = nn.Buffer(state["weight"])
        self.bias = nn.Buffer(state["bias"])
        self.solver = solver

    def forward(self, features: Tensor) -> Tensor:
        """SODEF's logits: reduces the features, solves the ODE from there, and applies the output layer."""
        start = F.linear(features, self.reduction)
        if self.solver == "rk4":
            end = self.flow.solve_rk4(start)
        else:
            end = self.flow.solve_dopri5(start, adjoint=self.solver == "adjoint")
        return F.linear(end, self.weight, self.bias)


class _AmsGrad:
    """Adam with AMSGrad, by PyTorch's fused function.

    The head is so small that `torch.optim.Adam`'s bookkeeping, and the compiler that it imports, would take a third of
    the fit's time.
    """

    def __init__(self, parameters: Iterable[Tensor], rate: float, eps: float) -> None:
        """Starts Adam's two moments, the second's running maximum and the step count at zero for each parameter."""
        self.parameters = list(parameters)
        self._state: list[Any] = [[torch.zeros_like(parameter) for parameter in self.parameters] for _ in range(3)]
        self._state.append([parameter.new_zeros(()) for parameter in self.parameters])
        self._settings: dict[str, Any] = {"lr": rate, "eps": eps, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0}
        self._settings |= {"fused": True, "amsgrad": True, "maximize": False}

    @torch.no_grad()
    def step(self) -> None:
        """Takes one step along the parameters' gradients, and clears those."""
        gradients = [cast(Tensor, parameter.grad) for parameter in self.parameters]
        adam(self.parameters, gradients, *self._state, **self._settings)
        for parameter in self.parameters:
            parameter.grad = None


def _simplex_corners(classes: int, dim: int) -> Tensor:
    """The points that SODEF sends the classes' features toward: unit rows of `dim` entries, as far apart as can be.

    There is one for each class. They form a simplex, in a random orientation.
    """
    # Centred one-hot vectors form a simplex. QR gives it in the `classes - 1` dimensions that it spans.
    centred_one_hot = torch.eye(classes) - 1 / classes
    corners = torch.linalg.qr(centred_one_hot).Q[:, : classes - 1]
    orientation = torch.linalg.qr(torch.randn(dim, classes - 1)).Q
    return F.normalize(corners @ orientation.T)


def _train_reduction(train: Train, features: Tensor, labels: Tensor, corners: Tensor) -> Tensor:
    """SODEF's phase 1: learns an orthogonal map, of shape (dim, width), that sends each class toward its own corner.

    `corners` are those of a simplex, and act as a fixed classifier on the reduced features.
    """
    width = features.shape[1]
    dim = corners.shape[1]
    unconstrained = nn.Parameter(torch.randn(width, dim))

    def loss(rows: Tensor) -> Tensor:
        """The cross-entropy of the training images `rows`, with the fixed corners as the classes' weights."""
        logits = features[rows] @ (corners @ _orthonormal_rows(unconstrained)).T
        return F.cross_entropy(logits, labels[rows])

    _run_phase("reduction", train, loss, [_AmsGrad([unconstrained], rate=0.1, eps=1e-2)], batch_size=128, epochs=4)
    return _orthonormal_rows(unconstrained).detach()


def _orthonormal_rows(matrix: Tensor) -> Tensor:
    """Orthonormal rows that span the columns of `matrix`, and vary smoothly with it, so that it can be trained."""
    basis, triangle = torch.linalg.qr(matrix)
    # QR alone may flip a column's sign from one step to the next.
    rows: Tensor = (basis * triangle.diagonal().sign()).T
    return rows


def _train_stability(train: Train, reduced: Tensor) -> Flow:
    """SODEF's phase 2: trains the ODE so that each of the `reduced` training features is a stable equilibrium."""
    dim = reduced.shape[1]
    # The ODE is dz/dt = sin(-(Wz + b)). From zero weights, every unit's Wz + b starts at 0, where the sine has a zero
    # that is to become the equilibrium. From random ones, large features leave some units stuck near its other zeros.
    flow = Flow(reduced.new_zeros(dim, dim), reduced.new_zeros(dim))

    def loss(rows: Tensor) -> Tensor:
        """SODEF's stability loss on the training images `rows`, with the authors' weights.

        It penalises dz/dt, to make the features equilibria, and a Jacobian diagonal that isn't negative, to make them
        stable.
        """
        batch = reduced[rows]
        drift: Tensor = (50 * flow(None, batch)).square().mean()
        instability = (flow.jacobian_diagonal(batch) + 1).exp().mean()
        return 0.1 * drift + 10 * instability

    _run_phase("stability", train, loss, [_AmsGrad(flow.parameters(), rate=1e-2, eps=1e-3)], batch_size=32, epochs=20)
    return flow


def _train_output(train: Train, reduced: Tensor, labels: Tensor, flow: Flow, base_logits: Tensor) -> nn.Linear:
    """SODEF's phase 3: trains the output layer through the ODE solver, and fine-tunes `flow` in place at a low rate.

    The layer starts as a match to the undefended model's `base_logits`: from random weights, it ends worse.
    """
    output = _least_squares_output(flow, reduced, base_logits)

    def loss(rows: Tensor) -> Tensor:
        """The cross-entropy of SODEF's head, through the ODE solver, on the training images `rows`."""
        logits = output(flow.solve_rk4(reduced[rows]))
        return F.cross_entropy(logits, labels[rows])

    optimizers = [_AmsGrad(output.parameters(), rate=1e-2, eps=1e-4), _AmsGrad(flow.parameters(), rate=1e-5, eps=1e-6)]
    _run_phase("output", train, loss, optimizers, batch_size=128, epochs=10)
    return output


@torch.no_grad()
def _least_squares_output(flow: Flow, reduced: Tensor, base_logits: Tensor, ridge: float = 1e-6) -> nn.Linear:
    """The start for training SODEF's output layer: the ridge regression from the ODE's end states to `base_logits`.

    Those are the undefended model's logits. The ODE, `flow`, starts from `reduced`: the training images' features,
    mapped to its dimension.
    """
    # A column of ones gives the bias.
    inputs = F.pad(flow.solve_rk4(reduced), (0, 1), value=1).double()
    gram = inputs.T @ inputs
    penalty = ridge * gram.diagonal().mean() * torch.eye(len(gram))
    solution = torch.linalg.solve(gram + penalty, inputs.T @ base_logits.double()).float()
    output = nn.Linear(reduced.shape[1], base_logits.shape[1], device="meta")  # draws no random weights
    output.weight = nn.Parameter(solution[:-1].T.contiguous())
    output.bias = nn.Parameter(solution[-1].clone())
    return output


def _run_phase(
    phase: str,
    train: Train,
    loss: Callable[[Tensor], Tensor],
    optimizers: list[_AmsGrad],
    batch_size: int,
    epochs: int,
) -> None:
    """Runs one phase of SODEF's training, which minimises `loss`, a function of a batch's training indices.

    The optimisers' parameters end at their mean over the last quarter of the steps: at a constant learning rate, any
    single step's are noisy.
    """
    images = len(train.labels)
    # The published epoch counts suit a large training set, so a small one is repeated to a minimum length.
    steps = epochs * math.ceil(max(images, MIN_EPOCH_IMAGES[phase]) / batch_size)
    batches = _shuffled_batches(images, batch_size, steps)
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    means = [parameter.detach().clone() for parameter in parameters]
    first_averaged_step = 3 * steps // 4
    for step, rows in enumerate(train.progress(batches, f"steps of the {phase} phase")):
        with torch.enable_grad():
            torch.autograd.backward(loss(rows))
        for optimizer in optimizers:
            optimizer.step()
        if step >= first_averaged_step:
            for mean, parameter in zip(means, parameters, strict=True):
                mean.lerp_(parameter.detach(), 1 / (step - first_averaged_step + 1))
    for mean, parameter in zip(means, parameters, strict=True):
        parameter.data = mean


def _shuffled_batches(images: int, batch_size: int, count: int) -> list[Tensor]:
    """Indices for `count` training batches, from a set of `images` images that is shuffled anew for each epoch."""
    batches: list[Tensor] = []
    while len(batches) < count:
        batches += torch.randperm(images).split(batch_size)
    return batches[:count]
