"""Sees which environment variables Python code looks up."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

ALL_VARIABLES = "*"
"""Stands for the list of the variables' names, which code reads by looping over the environment."""


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` with the name of each environment variable that Python code looks up in the `with` block."""
    # `os.getenv`, `get`, `in` and `items` all end in these two methods.
    kind: Any = type(os.environ)
    look_up = kind.__getitem__
    list_names = kind.__iter__

    def noted_look_up(environment: Any, name: str) -> Any:
        """The value of the variable `name`, once the listener has heard of it."""
        listener(os.fsdecode(name))
        return look_up(environment, name)

    def noted_list_names(environment: Any) -> Any:
        """The names of all variables, once the listener has heard that they are read."""
        listener(ALL_VARIABLES)
        return list_names(environment)

    kind.__getitem__ = noted_look_up
    kind.__iter__ = noted_list_names
    try:
        yield
    finally:
        kind.__getitem__ = look_up
        kind.__iter__ = list_names
