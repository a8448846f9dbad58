"""From a model's name to a frozen copy of it."""

import copy
from pathlib import Path

from torch import nn

from bench.errors import PLUGIN_ERRORS, InputError, one_line
from bench.experiment import imports
from bench.experiment.config import DEMO_MODEL, Experiment, ModelSpec
from bench.experiment.identity import content
from bench.experiment.suite import CHECKPOINT_SUFFIX, name_model
from bench.machine import crashes, devices
from bench.models.zoo import ZooModel


def zoo_entry(spec: ModelSpec, experiment: Experiment) -> ZooModel | None:
    if ":" in spec.source or spec.source == DEMO_MODEL or spec.source.endswith(CHECKPOINT_SUFFIX):
        return None
    return ZooModel.find(spec.source, spec.dataset, experiment.threats[0].norm, Path(experiment.model_dir))


def load(spec: ModelSpec, experiment: Experiment) -> tuple[nn.Module, str]:
    """The network, and a fingerprint of the user's code that built it."""
    if entry := zoo_entry(spec, experiment):
        return entry.load(), ""
    if spec.source == DEMO_MODEL:
        from bench.models import demo

        return demo.model(), ""
    if spec.source.endswith(CHECKPOINT_SUFFIX):
        from bench.training.checkpoint import load_model

        return load_model(Path(spec.source)), ""
    factory = imports.load_attribute(spec.source)
    if isinstance(factory, nn.Module):
        return factory, ""
    try:
        with crashes.step(f"building {spec.source}"):
            return factory(), content.of_code(factory)
    except PLUGIN_ERRORS as error:
        raise InputError(f"{spec.label} failed to build a model: {one_line(error)}") from error


def load_source(name: str, dataset: str, experiment: Experiment) -> tuple[nn.Module, str]:
    """Like `load`, for a model that an attack names. It comes frozen."""
    spec = ModelSpec(**dict(name_model(name, Path(experiment.folder))), dataset=dataset)
    with devices.seeded(0), devices.arithmetic():
        network, code = load(spec, experiment)
    return frozen_copy(network, name), code


def frozen_copy(network: object, label: str) -> nn.Module:
    """In eval mode and float32, without parallel or compiled wrappers. The caller's object is left as it is."""
    if not isinstance(network, nn.Module):
        raise InputError(f"{label} gave a {type(network).__name__}, not an nn.Module.")
    bare = _unwrapped(network)
    try:
        return _strip_wrappers(copy.deepcopy(bare)).float().eval().requires_grad_(False)
    except Exception as error:
        raise InputError(f"{label} can't be copied and frozen: {one_line(error)}") from error


def _unwrapped(network: nn.Module) -> nn.Module:
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(network.module)
    compiled = dict(network.named_children()).get("_orig_mod")
    return network if compiled is None else _unwrapped(compiled)


def _strip_wrappers(network: nn.Module) -> nn.Module:
    for name, child in list(network.named_children()):
        if (bare := _strip_wrappers(_unwrapped(child))) is not child:
            setattr(network, name, bare)
    return network
