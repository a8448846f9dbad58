"""`A+B`: one defence around another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from defenses.base import Model, State, Train, UnsuitedError


@dataclass(frozen=True)
class Chain:
    """The input meets the first part first. The last part is fitted first, and each other on what lies inside it.

    Each part's state is kept under its name: `rfi.rank`. A part sees only the class logits of a detector inside it.
    """

    parts: Mapping[str, Any]

    version: ClassVar = 1

    def fit(self, model: Model, train: Train) -> State:
        state = {"shape": torch.tensor(train.image_shape)}
        inner = model
        for name, part in reversed(list(self.parts.items())):
            own = part.fit(inner, train if inner is model else train.seen_by(inner)) or {}
            state |= {f"{name}.{key}": tensor.detach() for key, tensor in own.items()}
            device = train.device
            module = part.wrap(inner, {key: tensor.to(device) for key, tensor in _part_of(state, name).items()})
            inner = model.around(_classes_of(part, module).to(device).eval(), train.image_shape)
        return state

    def wrap(self, model: Model, state: State) -> nn.Module:
        return self._nested(model, state, "wrap")

    def surrogate(self, model: Model, state: State) -> nn.Module:
        """With its stand-in in place of each part that has one."""
        return self._nested(model, state, "surrogate")

    def _nested(self, model: Model, state: State, method: str) -> nn.Module:
        inner = model
        detectors = list[_ClassesOnly]()
        for name, part in reversed(list(self.parts.items())):
            stands_in = method == "surrogate" and hasattr(part, method)
            module: nn.Module = (part.surrogate if stands_in else part.wrap)(inner, _part_of(state, name))
            module = module if stands_in else _classes_of(part, module)
            detectors += [module] if isinstance(module, _ClassesOnly) else []
            inner = model.around(module.to(state["shape"].device).eval(), tuple(state["shape"].tolist()))
        return _WithRefusals(module, detectors) if detectors else module


class _ClassesOnly(nn.Module):
    """A detector without its last column. While `refusals` is a list, each call adds by how much that column led."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector
        self.refusals: list[Tensor] | None = None

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.detector(images)
        if self.refusals is not None:
            self.refusals.append(outputs[:, -1] - outputs[:, :-1].amax(1))
        return outputs[:, :-1]


class _WithRefusals(nn.Module):
    """Refuses an input if a detector refuses any image that it is handed for it."""

    def __init__(self, chain: nn.Module, detectors: list[_ClassesOnly]) -> None:
        super().__init__()
        self.chain = chain
        self.detectors = detectors

    def forward(self, images: Tensor) -> Tensor:
        refusals: list[Tensor] = []
        for detector in self.detectors:
            detector.refusals = refusals
        logits: Tensor = self.chain(images)
        for detector in self.detectors:
            detector.refusals = None  # they hold a graph, which can't be copied
        if not refusals or any(len(each) != len(images) for each in refusals):
            raise UnsuitedError(
                "the part before its detector doesn't hand it one image for each input. Put the detector first"
            )
        return torch.cat([logits, (logits.amax(1) + torch.stack(refusals).amax(0))[:, None]], 1)


def _classes_of(part: object, module: nn.Module) -> nn.Module:
    return _ClassesOnly(module) if getattr(part, "rejects", False) else module


def _part_of(state: State, name: str) -> State:
    return {key.removeprefix(f"{name}."): tensor.clone() for key, tensor in state.items() if key.startswith(f"{name}.")}
