"""`A+B`: one defence around another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from defenses.base import Model, State, Train


@dataclass(frozen=True)
class Chain:
    """The input meets the first part first. The last part is fitted first, and each other on what lies inside it.

    Each part's state is kept under its name: `rfi.rank`.
    """

    parts: Mapping[str, Any]

    version: ClassVar = 1

    def fit(self, model: Model, train: Train) -> State:
        state, inner = {"shape": torch.tensor(train.image_shape)}, model
        for name, part in reversed(list(self.parts.items())):
            own = part.fit(inner, train if inner is model else train.seen_by(inner)) or {}
            state |= {f"{name}.{key}": tensor.detach() for key, tensor in own.items()}
            device = train.device
            module = part.wrap(inner, {key: tensor.to(device) for key, tensor in _part_of(state, name).items()})
            inner = model.around(module.to(device).eval(), train.image_shape)
        return state

    def wrap(self, model: Model, state: State) -> nn.Module:
        return self._nested(model, state, "wrap")

    def surrogate(self, model: Model, state: State) -> nn.Module:
        """With its stand-in in place of each part that has one."""
        return self._nested(model, state, "surrogate")

    def _nested(self, model: Model, state: State, method: str) -> nn.Module:
        inner = model
        for name, part in reversed(list(self.parts.items())):
            module: nn.Module = (getattr(part, method, None) or part.wrap)(inner, _part_of(state, name))
            inner = model.around(module.to(state["shape"].device).eval(), tuple(state["shape"].tolist()))
        return module


def _part_of(state: State, name: str) -> State:
    return {key.removeprefix(f"{name}."): tensor.clone() for key, tensor in state.items() if key.startswith(f"{name}.")}
