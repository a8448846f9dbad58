"""`--budget`: when a run stops."""

import math
import time
from dataclasses import dataclass


class OutOfTimeError(Exception):
    pass


@dataclass
class Budget:
    deadline: float = math.inf
    """By the wall clock, which other processes and nodes share."""
    has_progressed: bool = False

    @property
    def is_spent(self) -> bool:
        """Never before some work is stored, so that the same command gets further each time."""
        return self.has_progressed and time.time() > self.deadline

    def require_time(self) -> None:
        if self.is_spent:
            raise OutOfTimeError
