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
        """Whether to stop. Never before some work is stored, so that the same command gets further each time."""
        return self.has_progressed and time.time() > self.deadline

    def require_time(self) -> None:
        """Raises `OutOfTimeError` if the budget is spent."""
        if self.is_spent:
            raise OutOfTimeError
