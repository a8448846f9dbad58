"""The undefended model, in the form of a defence."""

from dataclasses import dataclass
from typing import ClassVar, cast

from torch import nn

from defenses.base import Model, State, Train


@dataclass(frozen=True)
class NoDefense:
    """The model as it is: the baseline of every comparison."""

    version: ClassVar = 1
    needs: ClassVar = frozenset[str]()

    def fit(self, model: Model, train: Train) -> State:
        """The undefended baseline needs no training, so there are no tensors to pass to `wrap`."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The model itself, so that the undefended baseline is evaluated just as any defence is."""
        return cast(nn.Module, model)
