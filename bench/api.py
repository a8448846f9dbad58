"""The Python API: a model and tensors in, a DataFrame out."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from bench import config, devices, registry, results, runner, suite
from bench.config import ModelSpec, Named
from bench.data.split import Split, make_split
from bench.errors import InputError
from bench.models.loading import frozen_copy
from bench.subject import Subject
from reports import summary

_IN_MEMORY = "<in memory>:"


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
) -> pd.DataFrame:
    """One row per defence and eps, with the columns of `report --format csv`; accuracies are in percent.

    `images` and `labels` are tensors or arrays, as is `train`, the pair that defences are fitted on. `defenses` are
    names as on the command line, or a mapping from labels to defence objects or names. `out` keeps the results, for
    resuming and for `report`. Neither `model` nor any global random state is changed. Raises `InputError`.
    """
    objects = dict(defenses) if isinstance(defenses, Mapping) else {}
    flags = {"models": _IN_MEMORY, "defenses": [] if objects else defenses or [], "attacks": attacks, "norm": norm}
    experiment, resources = suite.resolve(
        None, flags | {"eps": eps, "seed": seed, "device": device, "batch_size": batch_size}
    )
    provided = {}
    for label, defense in objects.items():
        if label == "none":
            raise InputError('The label "none" is the baseline\'s. Choose another.')
        if isinstance(defense, str):
            defense = registry.DEFENSES.build(registry.DEFENSES.name(defense, Path.cwd()).source)
        registry.DEFENSES.require_interface(defense, label)
        provided[_IN_MEMORY + label] = defense
    spec = ModelSpec(label=type(model).__name__, source=_IN_MEMORY, dataset="tensors")
    named = [Named(label=label, source=_IN_MEMORY + label) for label in objects]
    experiment = experiment.model_copy(update={"models": (spec,), "defenses": (*experiment.defenses, *named)})

    with tempfile.TemporaryDirectory() as scratch, devices.seeded(0):
        session = runner.open_session(experiment, resources, Path(out or scratch))
        test, training = _split(images, labels, "images"), None if train is None else _split(*train, "train")
        subject = Subject(spec.label, frozen_copy(model, "model"), "", test, lambda: training, None, session.device)
        session.provided = provided | {_IN_MEMORY: subject}
        rows = results.load(session.store, runner.run(session))
    return pd.DataFrame([summary.flatten(record) for record in summary.summarise(rows)])


def _split(images: Any, labels: Any, origin: str) -> Split:
    arrays = (
        item.detach().cpu().numpy() if isinstance(item, torch.Tensor) else np.asarray(item) for item in (images, labels)
    )
    return make_split(next(arrays), next(arrays), origin)
