"""The Python API: a model and tensors in, a DataFrame out."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from attacks.faults import one_line
from bench.config import baselines, grammar, imports, registry, suite
from bench.config import experiment as config
from bench.config.experiment import ModelSpec
from bench.config.given_plugins import IN_MEMORY, GivenPlugins
from bench.config.plugins import Plugins
from bench.data import in_memory
from bench.errors import InputError
from bench.execution import validation
from bench.execution.loop import run_experiment
from bench.execution.run import Run
from bench.machine import devices
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.loading import frozen_copy, load_source
from bench.models.model_and_data import ModelAndData
from bench.models.model_loader import ModelLoader, hold_out
from bench.models.runtime import Runtime
from bench.results.frames import frame
from bench.store.manifest import Manifest
from bench.store.store import Store


@torch.inference_mode(False)
@torch.enable_grad()
def evaluate(
    model: nn.Module | str,
    images: Any,
    labels: Any = None,
    *,
    defenses: str | Sequence[Any] | Mapping[str, Any] = (),
    attacks: str | Sequence[Any] | Mapping[str, Any] = config.DEFAULT_ATTACKS,
    train: Any = None,
    norm: str | Sequence[str] = "Linf",
    eps: float | str | Sequence[float | str] | None = None,
    seed: int | Sequence[int] = 0,
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    out: str | Path | None = None,
    audit: bool = True,
    audit_all: bool = False,
    baseline: str = "none",
    split: str = "test",
    label: str | None = None,
    timing: bool = True,
    budget: str | None = None,
    tries: int | None = None,
    poison: int | None = None,
    curve: bool = False,
    corruptions: str | Path | None = None,
    prompt: str | Sequence[str] | None = None,
    classes: str | Path | Sequence[str] | None = None,
) -> pd.DataFrame:
    """One row per defence, eps and seed, with the columns of `report --format csv`; accuracies are in percent.

    `images` and `labels` are tensors or arrays, or `images` is a Dataset or DataLoader of both. `train`, which defences
    are fitted on, is such a pair, Dataset or DataLoader. `defenses` and `attacks` are names as on the command line,
    objects, or a mapping from labels to either. `label` names the model.
    Without `timing` the cost columns stay empty, which is quicker. After a `budget`, such as "2h", it
    returns the table so far. `tries`, `poison`, `curve` and `corruptions` are `run`'s options.
    `model` may also be "zero-shot:ORG/NAME", with its `classes`, as names or a file, and any `prompt`.
    `out` keeps the results, for resuming and for `report` and `load`. Neither `model` nor any global random
    state is changed. Raises `InputError`.
    """
    with tempfile.TemporaryDirectory() as scratch, devices.seeded(0), devices.arithmetic(), imports.frozen():
        _require_types(norm=(norm, str | list | tuple | None), label=(label, str | None), baseline=(baseline, str))
        _require_types(out=(out, str | os.PathLike | None))
        own_defenses = GivenPlugins(defenses, registry.DEFENSES)
        own_attacks = GivenPlugins(attacks, registry.ATTACKS)
        is_zero_shot = isinstance(model, str) and model.startswith(f"{config.ZERO_SHOT}:")
        flags: suite.Flags = {
            "models": [model if is_zero_shot else IN_MEMORY],
            "prompt": _plain(prompt),
            "classes": _plain(classes),
            "defenses": own_defenses.names,
            "attacks": own_attacks.names,
            "norm": norm,
            "audit": audit,
            "audit_all": audit_all,
            "split": split,
            "timing": timing,
            "budget": budget,
            "tries": _plain(tries),
            "poison": _plain(poison),
            "curve": curve,
            "corruptions": _plain(corruptions),
            "eps": _plain(eps),
            "seed": _plain(seed),
            "device": _plain(device),
            "batch_size": _plain(batch_size),
        }
        experiment, resources = suite.resolve(None, flags)
        given = experiment.models[0].model_copy(update={"dataset": "tensors"})
        name = given.label if is_zero_shot else type(model).__name__
        spec = ModelSpec(label=name, source=IN_MEMORY, dataset="tensors", title=label)
        named = tuple({each.source: each for each in (*experiment.defenses, *own_defenses.rows)}.values())
        grammar.require_distinct([each.shown for each in named], "defences")
        update = {"models": (spec,), "defenses": named, "attacks": (*experiment.attacks, *own_attacks.rows)}
        experiment = experiment.model_copy(update=update | {"baseline": baselines.find(baseline, named)})
        runtime = Runtime.of(experiment, resources, devices.pick(resources.device), devices.cores())

        plugins = Plugins(experiment, own_defenses.by_source, own_attacks.by_source)
        test = in_memory.read(images, labels, "images")
        training = None if train is None else in_memory.read(train, None, "train")
        if experiment.split == "val":
            test, training = hold_out(training, None)
        if is_zero_shot:
            model = ZeroShot(given.source.partition(":")[2])
            model.name_classes(given, test)
        network = frozen_copy(model, "model")
        sources = partial(load_source, dataset="cifar10", experiment=experiment)
        model_and_data = ModelAndData(spec.label, network, "", test, lambda: training, None, runtime.device, sources)
        loader = ModelLoader(experiment, runtime.device, {IN_MEMORY: model_and_data})
        manifest = Manifest(experiment=experiment, resources=resources)
        draft = Run(_store_in(out or scratch), manifest, runtime, plugins, loader)
        return frame(run_experiment(validation.validate(draft)).rows())


def _require_types(**arguments: tuple[object, Any]) -> None:
    for name, (value, kind) in arguments.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} is of type {type(value).__name__}. Give text.")


def _plain(value: Any) -> Any:
    """As a suite file would have it: Python's own numbers, lists and text."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value if getattr(value, "is_meta", False) else value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return [_plain(each) for each in itertools.islice(value, suite.MAX_CELLS + 1)]
    return str(value) if isinstance(value, Fraction | torch.device | Path) else value


def _store_in(folder: str | Path) -> Store:
    try:
        store = Store(Path(folder))
        store.root.mkdir(parents=True, exist_ok=True)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"out can't be made a folder ({one_line(error)}). Choose another.") from None
    if store.read_only:
        raise InputError(f"{store.root} is read-only. Choose another `out`.")
    return store
