"""The Python API: a model and tensors in, and results or adversarial images out."""

import io
import itertools
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from fractions import Fraction
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from attacks.base import Threat
from attacks.faults import one_line
from bench.config import baselines, grammar, imports, normalization, registry, suite
from bench.config import experiment as config
from bench.config.experiment import Experiment, ModelSpec
from bench.config.given_plugins import IN_MEMORY, GivenPlugins
from bench.config.plugins import Plugins
from bench.data import in_memory
from bench.data.split import Split
from bench.errors import InputError
from bench.evaluation import plain_attack
from bench.execution import validation
from bench.execution.loop import run_experiment
from bench.execution.run import Run
from bench.export import image_arrays
from bench.export.results import Results
from bench.machine import devices
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.loading import frozen_copy, load_source
from bench.models.model_and_data import ModelAndData
from bench.models.model_loader import ModelLoader, hold_out, reordered
from bench.models.runtime import Runtime
from bench.store.manifest import Manifest
from bench.store.store import Store

Arguments = ParamSpec("Arguments")


@torch.inference_mode(False)  # attacks need gradients, even if the caller has turned them off
@torch.enable_grad()
def compare(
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
    normalize: str | Sequence[Any] | None = None,
    margin: float | None = None,
    quiet: bool = False,
) -> Results:
    """Attacks a model with and without each defence, and says whether the defence makes it more robust.

    Neither `model` nor any global random state is changed.

    Args:
        model: A module from images in [0, 1], or as `normalize` makes them, to logits. It is evaluated in eval mode.
            Or "zero-shot:ORG/NAME", for a model such as CLIP, which classifies by the names of the `classes`.
        images: The test images, as a tensor, an array or a list. Or a `Dataset` or `DataLoader` of images and labels,
            which is read into memory once. A plain `DataLoader`'s `shuffle` and `drop_last` are ignored.
        labels: Each image's class index. Leave it out if `images` holds the labels too.
        defenses: Names as on the command line, such as "jpeg+rfi@k=20"; or defence objects; or a mapping from the
            rows' labels to either. The undefended model, "none", is always evaluated too.
        attacks: Names, attack objects, or a mapping from the columns' labels to either. "none" runs no attack.
        train: The data that defences are fitted on: an (images, labels) pair, a `Dataset` or a `DataLoader`.
        norm: "Linf", "L2" or "L1". With a list, each runs at its default eps.
        eps: The largest perturbation, for pixels in [0, 1]: a number, a fraction such as "8/255", or a list of those.
            The default is 8/255 in Linf, 0.5 in L2 and 12 in L1.
        seed: The seed for fitting defences, for attacks and for random defences. With a list, each is run in turn.
        device: "cpu", "cuda" or "cuda:N". "auto" takes CUDA where there is one.
        batch_size: How many images go through the model at once. By default it is fitted to the device.
        out: A folder to keep the results and the test images in, for resuming and for `report`, `sync` and `load`. By
            default none is kept.
        audit: Whether a defence that seems to gain is attacked further, with adaptive attacks. Without that only
            `attacks` run, and a gain's verdict is "unverified".
        audit_all: Whether those adaptive attacks run on every robust image, even of a defence that shows no gain.
        baseline: The label or name of the defence that the others are compared with.
        split: "test" evaluates on `images`. "val" evaluates on a held-out part of `train`, for tuning.
        label: What tables call the model. By default, the name of its class.
        timing: Whether to time each defence. Without that the cost columns stay empty, which is quicker.
        budget: A time limit, such as "90m" or "2h", after which the table so far is returned.
        margin: The smallest change, in points, that matters. Each comparison then stops once it is settled.
        tries: How often the attacker may send each image to a random defence, which must be right every time.
        poison: How many images of each batch the attacker chooses freely, to spoil the predictions on the rest.
        curve: Whether to find the smallest eps that breaks each image, up to the largest `eps`.
        corruptions: A folder in CIFAR-10-C's or ImageNet-C's layout, or "generate", to add the accuracy under common
            corruptions.
        prompt: For a zero-shot model: a text with {} in place of the class name. Several are averaged. The default is
            "a photo of a {}.".
        classes: For a zero-shot model: the class names in the order of their indices, or a file with one on each line.
        normalize: What to put in front of a model that takes normalised images: a (mean, std) pair, or text as for
            `--normalize`, such as "cifar10". "none" insists on a model that seems not to suit its data.
        quiet: Whether to print nothing, and so show no progress.

    Raises:
        InputError: For bad input. Its message names the cause and the cure.
    """
    # For a repeatable run, this fixes the global seeds and PyTorch's float32 settings, and restores them at the end.
    # `frozen` reads each of the user's source files once, so that the code that runs is the code that is hashed.
    with _silenced(quiet), devices.seeded(0), devices.arithmetic(), imports.frozen():
        _require_type("norm", norm, str | list | tuple | None)
        _require_type("label", label, str | None)
        _require_type("baseline", baseline, str)
        _require_type("out", out, str | os.PathLike | None)
        # An argument of names alone ends up in `names`, to be parsed. Any other is added by `_with_objects`.
        given_defenses = GivenPlugins(defenses, registry.DEFENSES)
        given_attacks = GivenPlugins(attacks, registry.ATTACKS)
        is_zero_shot = isinstance(model, str) and model.startswith(f"{config.ZERO_SHOT}:")

        # These are checked by the command line's own parser. IN_MEMORY stands in for the name of a model object.
        flags: suite.Flags = {
            "models": [model if is_zero_shot else IN_MEMORY],
            "prompt": _as_suite_value(prompt),
            "classes": _as_suite_value(classes),
            "normalize": _as_suite_value(normalize),
            "defenses": given_defenses.names,
            "attacks": given_attacks.names,
            "norm": norm,
            "audit": audit,
            "audit_all": audit_all,
            "split": split,
            "timing": timing,
            "budget": budget,
            "tries": _as_suite_value(tries),
            "poison": _as_suite_value(poison),
            "curve": curve,
            "margin": margin,
            "corruptions": _as_suite_value(corruptions),
            "eps": _as_suite_value(eps),
            "seed": _as_suite_value(seed),
            "device": _as_suite_value(device),
            "batch_size": _as_suite_value(batch_size),
        }
        experiment, resources = suite.resolve(None, flags)  # None: no TOML file adds to the flags
        # The images belong to no named data set, so "tensors" replaces the parser's default.
        resolved_model = experiment.models[0].model_copy(update={"dataset": "tensors"})
        model_name = resolved_model.label if is_zero_shot else type(model).__name__
        spec = ModelSpec(
            label=model_name, source=IN_MEMORY, dataset="tensors", title=label, normalize=resolved_model.normalize
        )
        experiment = _with_objects(experiment, spec, given_defenses, given_attacks, baseline)
        runtime = Runtime.of(experiment, resources, devices.pick(resources.device), devices.cores())
        plugins = Plugins(experiment, given_defenses.by_source, given_attacks.by_source)

        test_split = in_memory.read(images, labels, "images")
        train_split = None if train is None else in_memory.read(train, None, "train")
        if experiment.split == "val":
            test_split, train_split = hold_out(train_split, None)  # None: hold out the default number
        if is_zero_shot:
            model = ZeroShot(resolved_model.source.removeprefix(f"{config.ZERO_SHOT}:"))
            model.name_classes(resolved_model, test_split)  # builds its last layer from the class names
        loader = _loader_for(frozen_copy(model, "model"), test_split, train_split, experiment, runtime.device)

        manifest = Manifest(experiment=experiment, resources=resources)  # the settings that are stored with the results
        scratch = None if out else tempfile.mkdtemp()
        draft = Run(_writable_store(out or str(scratch)), manifest, runtime, plugins, loader)
        if scratch:
            weakref.finalize(draft.store, shutil.rmtree, scratch, ignore_errors=True)
        # `validate` checks the models and data, and gives the run the ids under which its results are stored.
        validated = validation.validate(draft)
        outcome = run_experiment(validated)
        if out:
            image_arrays.keep(draft.store, validated.manifest.models[0], loader[0].test)
        manifests = [run.manifest for run in outcome.runs]
        results = outcome.results(with_examples=True)
        return Results(draft.store, manifests, results, outcome.runs, is_temporary=bool(scratch))


def _giving_the_table(function: Callable[Arguments, Results]) -> Callable[Arguments, pd.DataFrame]:
    """`function`, with the same arguments, but returning only the table of its results."""

    @wraps(function, assigned=())
    def evaluate(*args: Arguments.args, **kwargs: Arguments.kwargs) -> pd.DataFrame:
        """Does what `compare` does, and returns its `table`. A warning gives the cause of any row's failure."""
        results = function(*args, **kwargs)
        for failure in results.failures:
            warnings.warn(failure, stacklevel=2)
        return results.table

    return evaluate


evaluate = _giving_the_table(compare)


@torch.inference_mode(False)
@torch.enable_grad()
def attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float | str | None = None,
    norm: str = "Linf",
    seed: int = 0,
    batch_size: int | None = None,
    normalize: str | Sequence[Any] | None = None,
) -> Tensor:
    """Attacks a model with `fast`, on the device of the images. It prints nothing, and stores nothing.

    The model is attacked in eval mode. Its own mode and gradients, and the global random state, stay as they were.

    Args:
        model: A module from images in [0, 1], or as `normalize` makes them, to logits.
        images: A floating-point tensor of shape (images, channels, height, width), in [0, 1].
        labels: Each image's class index.
        eps: The largest perturbation. The default is 8/255 in Linf, 0.5 in L2 and 12 in L1.
        norm: "Linf", "L2" or "L1".
        seed: The seed of the attack.
        batch_size: How many images go through the model at once. By default it is fitted to the device.
        normalize: As for `compare`.

    Returns:
        A tensor like `images`, with an adversarial example in place of each image that was broken. Each was checked to
        lie within eps, and to be misclassified. An image that resisted, or was wrong already, is unchanged.
    """
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        raise InputError("images must be a floating-point tensor of shape (images, channels, height, width).")
    if not len(images):
        return images.detach().clone()
    options: dict[str, Any] = {
        "eps": _as_suite_value(eps),
        "norm": norm,
        "seed": _as_suite_value(seed),
        "batch_size": _as_suite_value(batch_size),
        "device": str(images.device),
        # A model that is still being trained may well seem not to suit its data.
        "normalize": normalization.AS_GIVEN if normalize is None else _as_suite_value(normalize),
    }
    with _silenced(True), devices.seeded(0), devices.arithmetic():
        experiment, resources = suite.resolve(None, {"models": [IN_MEMORY], **options})
        if len(experiment.threats) > 1 or experiment.seeds:
            raise InputError("attack takes one norm, eps and seed. `compare` takes several.")
        runtime = Runtime.of(experiment, resources, devices.pick(resources.device), devices.cores())
        test = in_memory.read(images, labels, "images")
        if test.shape != images.shape[1:]:
            raise InputError(f"images has the shape {tuple(images.shape)}. Put the channels second.")
        network = frozen_copy(model, "model")
        model_and_data = ModelAndData(
            "model", network, "", test, lambda: None, None, runtime.device, normalize=experiment.models[0].normalize
        )
        (threat,) = experiment.threats
        adversarial = plain_attack.run(model_and_data, runtime, Threat(threat.norm, threat.radius))
        if adversarial is None:  # it needs the further attacks that a run adds
            results = compare(model, images, labels, attacks="fast", audit=False, timing=False, **options)
            found = results.examples("none")
            adversarial = test.images().index_copy(0, found.indices, found.images)
    return adversarial.to(images)


@contextmanager
def _silenced(is_silent: bool) -> Iterator[None]:
    """Drops whatever is printed inside it, if `is_silent`."""
    with ExitStack() as redirections:
        if is_silent:
            redirections.enter_context(redirect_stdout(io.StringIO()))
            redirections.enter_context(redirect_stderr(io.StringIO()))
        yield


def _require_type(name: str, value: object, allowed: Any) -> None:
    """Raises InputError unless a text argument of `evaluate` has one of the `allowed` types.

    The message gives the argument's `name`, where a wrong `value` would otherwise fail obscurely later on.
    """
    if not isinstance(value, allowed):
        raise InputError(f"{name} is of type {type(value).__name__}. Give text.")


def _as_suite_value(value: Any) -> Any:
    """Converts an argument of `evaluate` to plain numbers, lists and text, as a TOML suite file would hold it.

    The validation of those files can then check it. A value that can't be converted is returned as it is, for that
    validation to refuse.
    """
    if isinstance(value, torch.Tensor) and value.is_meta:
        return value  # it holds no values to convert
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        # The iterable may be endless, so it is cut just past MAX_CELLS, the limit on an experiment's size.
        return [_as_suite_value(item) for item in itertools.islice(value, suite.MAX_CELLS + 1)]
    if isinstance(value, Fraction | torch.device | Path):
        return str(value)
    return value


def _with_objects(
    experiment: Experiment, model: ModelSpec, defenses: GivenPlugins, attacks: GivenPlugins, baseline: str
) -> Experiment:
    """A copy of `experiment` with the model, defences and attacks that `evaluate` was given as Python objects.

    The parser that built the experiment takes only names, so it couldn't add them. The `baseline`, the defence that the
    others are compared with, is looked up only now, as it may be one of these objects.
    """
    # `rows` has each item of an argument that held objects or labels. A defence that is in both lists is kept once.
    by_source = {named.source: named for named in (*experiment.defenses, *defenses.rows)}
    all_defenses = tuple(by_source.values())
    grammar.require_distinct([named.shown for named in all_defenses], "defences")
    changes = {
        "models": (model,),
        "defenses": all_defenses,
        "attacks": (*experiment.attacks, *attacks.rows),
        "baseline": baselines.find(baseline, all_defenses),
    }
    return experiment.model_copy(update=changes)


def _loader_for(
    network: nn.Module, test: Split, train: Split | None, experiment: Experiment, device: torch.device
) -> ModelLoader:
    """Wraps the `network` and images given to `evaluate` in the loader from which a run takes its models.

    The run then treats them like a model named on the command line, though no file is read.
    """
    (spec,) = experiment.models
    load_source_model = partial(load_source, dataset=spec.dataset, experiment=experiment)  # for `transfer@source=`
    test, order = reordered(test)
    code_hash = ""  # no file of the user's built the model
    n = None  # all the test images are used
    model_and_data = ModelAndData(
        spec.label, network, code_hash, test, lambda: train, n, device, load_source_model, spec.normalize, order
    )
    return ModelLoader(experiment, device, {IN_MEMORY: model_and_data})  # already loaded, under its stand-in name


def _writable_store(folder: str | Path) -> Store:
    """Opens the `folder` in which `evaluate` keeps its results, and creates it if need be.

    Raises InputError if it can't be written, so that this shows before any long work.
    """
    try:
        store = Store(Path(folder))
        store.root.mkdir(parents=True, exist_ok=True)
    except InputError:  # a ValueError, which would be reworded below
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"out can't be made a folder ({one_line(error)}). Choose another.") from None
    if store.read_only:
        raise InputError(f"{store.root} is read-only. Choose another `out`.")
    return store
