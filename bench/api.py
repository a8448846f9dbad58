"""The Python API: a model and tensors in, a DataFrame out."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import nn

from bench.cli import progress
from bench.data.split import Split, make_split
from bench.errors import InputError
from bench.experiment import baselines, config, grammar, imports, registry, suite
from bench.experiment.config import ModelSpec, Named
from bench.experiment.plugins import Plugins
from bench.machine import devices
from bench.models.loading import frozen_copy, load_source
from bench.models.model_and_data import ModelAndData
from bench.models.model_loader import ModelLoader, hold_out
from bench.models.runtime import Runtime
from bench.running.coordinator import Coordinator
from bench.store.store import Store
from bench.views.frames import frame
from defenses.base import Defense

_IN_MEMORY = "<in memory>:"


@torch.inference_mode(False)
@torch.enable_grad()
def evaluate(
    model: nn.Module,
    images: Any,
    labels: Any,
    *,
    defenses: str | Sequence[str] | Mapping[str, Any] = (),
    attacks: str | Sequence[str] = config.DEFAULT_ATTACKS,
    train: tuple[Any, Any] | None = None,
    norm: str = "Linf",
    eps: float | str | Sequence[float | str] | None = None,
    seed: int | Sequence[int] = 0,
    device: str = "auto",
    batch_size: int | None = None,
    out: str | Path | None = None,
    audit: bool = True,
    audit_all: bool = False,
    baseline: str = "none",
    split: str = "test",
    label: str | None = None,
    timing: bool = True,
    budget: str | None = None,
) -> pd.DataFrame:
    """One row per defence, eps and seed, with the columns of `report --format csv`; accuracies are in percent.

    `images` and `labels` are tensors or arrays, as is `train`, the pair that defences are fitted on. `defenses` are
    names as on the command line, or a mapping from labels to defence objects or names. `label` names the model.
    Without `timing` the cost columns stay empty, which is quicker. After a `budget`, such as "2h", it
    returns the table so far.
    `out` keeps the results, for resuming and for `report` and `load`. Neither `model` nor any global random
    state is changed. Raises `InputError`.
    """
    objects = dict(defenses) if isinstance(defenses, Mapping) else {}
    flags: suite.Flags = {
        "models": _IN_MEMORY,
        "defenses": [] if objects else defenses or [],
        "attacks": attacks,
        "norm": norm,
        "audit": audit,
        "audit_all": audit_all,
        "split": split,
        "timing": timing,
        "budget": budget,
        "eps": eps,
        "seed": seed if isinstance(seed, Integral | str) else list(cast(Sequence[int], seed)),
        "device": device,
        "batch_size": batch_size,
    }
    experiment, resources = suite.resolve(None, flags)
    if "none" in objects:
        raise InputError('The label "none" is the baseline\'s. Choose another.')
    spec = ModelSpec(label=type(model).__name__, source=_IN_MEMORY, dataset="tensors", title=label)
    named = (*experiment.defenses, *(row for name, item in objects.items() for row in _rows(name, item)))
    objects = {_IN_MEMORY + name: item for name, item in objects.items()}
    update = {"models": (spec,), "defenses": named, "baseline": baselines.find(baseline, named)}
    experiment = experiment.model_copy(update=update)
    runtime = Runtime.of(experiment, resources, devices.pick(resources.device), devices.cores())

    with tempfile.TemporaryDirectory() as scratch, devices.seeded(0), imports.frozen():
        store = Store(Path(out or scratch))
        plugins = Plugins(
            experiment,
            {each.source: _defense(objects[each.source], each.label) for each in named if each.source in objects},
        )
        test, training = _split(images, labels, "images"), None if train is None else _split(*train, "train")
        if experiment.split == "val":
            test, training = hold_out(training, None)
        network, sources = frozen_copy(model, "model"), partial(load_source, dataset="cifar10", experiment=experiment)
        subject = ModelAndData(spec.label, network, "", test, lambda: training, None, runtime.device, sources)
        subjects = ModelLoader(experiment, runtime.device, {_IN_MEMORY: subject})
        coordinator = Coordinator(experiment, resources, store, runtime, plugins, subjects)
        return frame(coordinator.rows(coordinator.run_seeds(monitor=progress.monitor)))


def _rows(label: str, item: Any) -> list[Named]:
    """A name with a list of values makes several, and a chain is loaded part by part."""
    rows = grammar.defenses([f"_={item}"], Path.cwd()) if isinstance(item, str) and "+" in item else ()
    if len(rows) > 1 or any(row.parts for row in rows):
        return [row.model_copy(update={"label": label + row.shown[1:], "title": None}) for row in rows]
    return [Named(label=label, source=_IN_MEMORY + label)]


def _defense(item: Any, label: str) -> Defense:
    if isinstance(item, str):
        item = registry.DEFENSES.build(registry.DEFENSES.name(item, Path.cwd()).source)
    registry.DEFENSES.require_interface(item, label)
    return cast(Defense, item)


def _split(images: Any, labels: Any, origin: str) -> Split:
    return make_split(_array(images), _array(labels), origin)


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
