"""`--budget`: when a run stops."""

import math
import time
from dataclasses import dataclass


class OutOfTimeError(Exception):
    """The budget is spent, and work is left."""


@dataclass
class Budget:
    """The time that a command may take."""

    deadline: float = math.inf
    """By the wall clock, which other processes and nodes share."""
    has_progressed: bool = False
    """Whether this command has stored any work yet."""

    @property
    def is_spent(self) -> bool:
        """Whether `--budget` has run out. Never before some work is stored, so that each rerun gets further."""
        return self.has_progressed and time.time() > self.deadline

    def require_time(self) -> None:
        """Raises `OutOfTimeError` if `--budget` has run out, so that no further work is begun."""
        if self.is_spent:
            raise OutOfTimeError
