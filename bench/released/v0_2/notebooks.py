"""Release 0.2 called the cache a notebook. These take it under that keyword."""

import functools
import inspect
from typing import Any

from bench.fitting import fitter, shared_work
from bench.measuring.timing import timekeeper
from bench.released import adoption
from bench.reuse import classifier_finder, redo


def _taking_notebook(today: Any) -> Any:
    if isinstance(today, type):
        return type(today.__name__, (today,), {"__init__": _taking_notebook(vars(today)["__init__"])})

    @functools.wraps(today)
    def released(*arguments: Any, **keywords: Any) -> Any:
        return today(*arguments, **{"cache" if name == "notebook" else name: each for name, each in keywords.items()})

    parameters = inspect.signature(today).parameters.values()
    renamed = [each.replace(name="notebook") if each.name == "cache" else each for each in parameters]
    vars(released)["__signature__"] = inspect.Signature(renamed)
    return released


Adoption = _taking_notebook(adoption.Adoption)
ClassifierFinder = _taking_notebook(classifier_finder.ClassifierFinder)
Fitter = _taking_notebook(fitter.Fitter)
SharedWork = _taking_notebook(shared_work.SharedWork)
Timekeeper = _taking_notebook(timekeeper.Timekeeper)
generation = _taking_notebook(redo.generation)
renew = _taking_notebook(redo.renew)
