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
        """The baseline learns nothing."""
        return {}

    def wrap(self, model: Model, state: State) -> nn.Module:
        """The undefended model itself."""
        return cast(nn.Module, model)
