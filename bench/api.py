"""The Python API: a model and tensors in, a DataFrame out."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from bench.cli import progress
from bench.data.split import Split, make_split
from bench.errors import InputError
from bench.experiment import config, imports, registry, suite
from bench.experiment.config import ModelSpec, Named
from bench.experiment.plugins import Plugins
from bench.machine import devices
from bench.models.loading import frozen_copy, load_source
from bench.models.runtime import Runtime
from bench.models.subject import Subject
from bench.models.subjects import Subjects
from bench.running.coordinator import Coordinator
from bench.store.store import Store
from bench.views import results
from defenses.base import Defense
from reports import summary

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
    seed: int = 0,
    device: str = "auto",
    batch_size: int | None = None,
    out: str | Path | None = None,
    audit: bool = True,
    audit_all: bool = False,
) -> pd.DataFrame:
    """One row per defence and eps, with the columns of `report --format csv`; accuracies are in percent.

    `images` and `labels` are tensors or arrays, as is `train`, the pair that defences are fitted on. `defenses` are
    names as on the command line, or a mapping from labels to defence objects or names. `out` keeps the results, for
    resuming and for `report`. Neither `model` nor any global random state is changed. Raises `InputError`.
    """
    objects = dict(defenses) if isinstance(defenses, Mapping) else {}
    flags: suite.Flags = {
        "models": _IN_MEMORY,
        "defenses": [] if objects else defenses or [],
        "attacks": attacks,
        "norm": norm,
    }
    flags |= {"audit": audit, "audit_all": audit_all}
    experiment, resources = suite.resolve(
        None, flags | {"eps": eps, "seed": seed, "device": device, "batch_size": batch_size}
    )
    if "none" in objects:
        raise InputError('The label "none" is the baseline\'s. Choose another.')
    spec = ModelSpec(label=type(model).__name__, source=_IN_MEMORY, dataset="tensors")
    named = [Named(label=label, source=_IN_MEMORY + label) for label in objects]
    experiment = experiment.model_copy(update={"models": (spec,), "defenses": (*experiment.defenses, *named)})
    runtime = Runtime.of(experiment, resources, devices.pick(resources.device), devices.cores())

    with tempfile.TemporaryDirectory() as scratch, devices.seeded(0), imports.frozen():
        store = Store(Path(out or scratch))
        plugins = Plugins(experiment, {_IN_MEMORY + label: _defense(item, label) for label, item in objects.items()})
        test, training = _split(images, labels, "images"), None if train is None else _split(*train, "train")
        network, sources = frozen_copy(model, "model"), partial(load_source, dataset="cifar10", experiment=experiment)
        subject = Subject(spec.label, network, "", test, lambda: training, None, runtime.device, sources)
        subjects = Subjects(experiment, runtime.device, {_IN_MEMORY: subject})
        coordinator = Coordinator(experiment, resources, store, runtime, plugins, subjects)
        manifest, plans = coordinator.run(monitor=progress.monitor)
        rows = results.load(store, manifest, plans=plans)
    return pd.DataFrame([summary.flatten(record) for record in summary.summarise(rows)])


def _defense(item: Any, label: str) -> Defense:
    defense: Defense = (
        registry.DEFENSES.build(registry.DEFENSES.name(item, Path.cwd()).source) if isinstance(item, str) else item
    )
    registry.DEFENSES.require_interface(defense, label)
    return defense


def _split(images: Any, labels: Any, origin: str) -> Split:
    arrays = (
        item.detach().cpu().numpy() if isinstance(item, torch.Tensor) else np.asarray(item) for item in (images, labels)
    )
    return make_split(next(arrays), next(arrays), origin)
