"""From a model's name to a frozen copy of it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from attacks.faults import one_line
from bench.config import imports, wrappers
from bench.config.experiment import DEMO_MODEL, Experiment, ModelSpec
from bench.config.hashing import content
from bench.config.suite import CHECKPOINT_SUFFIX, is_from_hub, is_from_zoo, is_torchscript, name_model
from bench.data.preprocessing import Preprocessing
from bench.errors import PLUGIN_ERRORS, InputError
from bench.machine import crashes, devices
from bench.models.classifier import shallow_copy
from bench.models.loaders import hubs
from bench.models.loaders.zero_shot import ZeroShot
from bench.models.loaders.zoo import ZooModel


def zoo_entry(spec: ModelSpec, experiment: Experiment) -> ZooModel | None:
    if not is_from_zoo(spec.source) or spec.source.endswith(CHECKPOINT_SUFFIX):
        return None
    return ZooModel.find(spec.source, spec.dataset, experiment.threats[0].norm, Path(experiment.model_dir))


def load(spec: ModelSpec, experiment: Experiment) -> tuple[nn.Module, str]:
    """The network, and a fingerprint of the user's code that built it."""
    if entry := zoo_entry(spec, experiment):
        return entry.load(), ""
    if spec.source == DEMO_MODEL:
        from bench.models.loaders import demo

        return demo.model(), ""
    if spec.source.endswith(CHECKPOINT_SUFFIX):
        from bench.models.training.checkpoint import load_model

        return load_model(Path(spec.source)), ""
    if spec.is_zero_shot:
        return ZeroShot(spec.source.partition(":")[2]), ""
    if is_from_hub(spec.source):
        return hubs.load(spec.source), ""
    if is_torchscript(Path(spec.source)):
        return torch.jit.load(spec.source, "cpu"), ""
    factory = imports.load_attribute(spec.source)
    if isinstance(factory, nn.Module | Mapping):
        return cast(nn.Module, factory), ""
    try:
        with crashes.step(f"building {spec.source}"):
            return factory(), content.of_code(factory)
    except PLUGIN_ERRORS as error:
        raise InputError(f"{spec.label} failed to build a model: {one_line(error)}") from error


def load_source(name: str, dataset: str, experiment: Experiment) -> tuple[nn.Module, str]:
    """Like `load`, for a model that an attack names. It comes frozen."""
    spec = ModelSpec(**dict(name_model(name, Path(experiment.folder))), dataset=dataset)
    if spec.is_zero_shot:
        raise InputError(
            f"{name} can't be an attack's source. Write its examples out, and give them as examples@file=."
        )
    with devices.seeded(0), devices.arithmetic():
        network, code = load(spec, experiment)
    return frozen_copy(network, name), code


def own_preprocessing(spec: ModelSpec, experiment: Experiment, network: object) -> Preprocessing | None:
    if entry := zoo_entry(spec, experiment):
        return entry.preprocessing
    return network.preprocessing if isinstance(network, hubs.Published | ZeroShot) else None


def frozen_copy(network: object, label: str) -> nn.Module:
    """In eval mode and float32, without parallel or compiled wrappers. The caller's object is left as it is."""
    if not isinstance(network, nn.Module):
        is_state = isinstance(network, Mapping)
        cure = wrappers.STATE_DICT.format(path="PATH") if is_state else wrappers.FUNCTION if callable(network) else ""
        advice = f" Build the model around it:\n{cure}" if cure else ""
        raise InputError(f"{label} gave a {type(network).__name__}, not an nn.Module.{advice}")
    bare = _unwrapped(network)
    # weight_norm and pruning keep a computed weight on the layer, which can't be copied with its graph.
    attributes = [value for layer in bare.modules() for value in vars(layer).values() if isinstance(value, Tensor)]
    computed = {id(value): value.detach().clone() for value in attributes if not value.is_leaf}
    try:
        frozen = _strip_wrappers(copy.deepcopy(bare, computed)).float()
        for layer in frozen.modules():
            if "train" in vars(layer):  # torch.export's modules refuse a change of mode, as theirs is fixed
                del layer.train, layer.eval
            _bake_in_weights(layer)
        for parameter in frozen.parameters():
            parameter.detach_()
        return frozen.eval()
    except Exception as error:
        raise InputError(f"{label} can't be copied and frozen: {one_line(error)}") from error


def with_unregistered_modules_frozen(network: nn.Module, images: Tensor) -> nn.Module:
    """`eval` and `to` miss the modules that it keeps in a plain list, a dict or another object. A deep copy doesn't."""
    if isinstance(network, torch.jit.ScriptModule):
        return network
    memo: dict[int, object] = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    copied = copy.deepcopy(network, memo)
    registered = set(map(id, copied.modules()))
    missed = [each for each in memo.values() if isinstance(each, nn.Module) and id(each) not in registered]
    if not missed:
        return network
    for module in missed:
        for parameter in module.float().to(images.device).parameters():
            parameter.detach_()
    as_given = shallow_copy(copied)
    for module in missed:
        module.training = False
    # The mode is hashed, so a change that has no effect would cost it its stored results.
    return as_given if _is_same_function(as_given, copied, images) else copied


@torch.no_grad()
def _is_same_function(first: nn.Module, second: nn.Module, images: Tensor) -> bool:
    with devices.seeded(0), suppress(*PLUGIN_ERRORS):
        before = devices.generator_states()
        return torch.equal(first(images.clone()), second(images.clone())) and devices.generator_states() == before
    return False


def _bake_in_weights(layer: nn.Module) -> None:
    """Those that a hook computes anew at each call."""
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            prune.remove(layer, hook._tensor_name)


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
