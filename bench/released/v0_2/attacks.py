"""What stands for the released names in `table_attacks`."""

from dataclasses import astuple, dataclass
from operator import attrgetter

from torch import Tensor

from attacks.audit.ascent import Climber, RouteTarget
from attacks.search.schedule import PHASES, Phase


@dataclass(frozen=True)
class Rung:
    """A `Phase`, whose `sample_size` was `scouts`."""

    steps: int
    first_step: float
    restart: bool
    scouts: int
    starts: int = 1
    noise: float = 0
    cuts: tuple[tuple[int, int], ...] = ()
    softness: float = 0

    @property
    def cost(self) -> int:
        return Phase(*astuple(self)).cost


TRIAL_STEPS, MAP_PROBES = 5, 8192
LADDER = tuple(Rung(*astuple(phase)) for phase in PHASES)
rungs = property(attrgetter("phases_done"))


def scores(self: Climber, outputs: Tensor) -> Tensor:
    return self.route.scores(outputs)


def logits(self: Climber, outputs: Tensor) -> Tensor:
    return RouteTarget.of(self.route, self.classes).logits(outputs)
