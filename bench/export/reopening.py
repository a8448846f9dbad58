"""Loads a stored experiment's models, plugins and images again: from the user's own files, or from a bundle."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from bench.config import imports
from bench.config.experiment import Named
from bench.data.split import Split
from bench.errors import InputError
from bench.execution.run import Run
from bench.export import image_arrays, trust
from bench.export.bundle import Bundle
from bench.machine import devices
from bench.store.manifest import Manifest
from bench.store.store import Store


@contextmanager
def reopened(store: Store, manifest: Manifest, device: torch.device, is_trusted: bool) -> Iterator[Run]:
    """Opens a stored experiment, so that its models and defences can be loaded again inside the `with` block.

    Args:
        store: The results folder. In a bundle, its files and images take the place of the author's.
        manifest: The experiment's stored settings.
        device: Where to run its models.
        is_trusted: Whether a bundle's code may run. If not, only what `trust.needs_no_code` allows can be loaded.
    """
    bundle = Bundle.at(store)
    data = None
    redirection: AbstractContextManager[None] = nullcontext()
    if bundle and bundle.holds(manifest):
        if is_trusted:
            redirection = bundle.redirected(manifest)
        manifest = _with_stored_class_names(store, bundle.relocated(manifest))
        data = partial(bundle.data, manifest)
    if bundle and not is_trusted:
        manifest = trust.without_code(manifest, keeps_any=data is not None)
    # `frozen` reads each of the user's files once, so that the code that runs is what is hashed.
    with redirection, imports.frozen():
        yield Run.open(store, manifest, device, devices.cores(), data)


def stored_images(store: Store, manifest: Manifest, model_index: int) -> Split | None:
    """A model's test images, if the results folder holds them, as a bundle does. No code runs for that."""
    bundle = Bundle.at(store)
    if bundle and bundle.holds(manifest):
        test, _ = bundle.data(manifest, model_index)
        return test
    if not was_given_as_object(manifest.experiment.models[model_index]):
        return None
    file = store.root / image_arrays.place_of(manifest.models[model_index].data)
    if not file.exists():
        raise InputError(
            "Its images were passed to `evaluate`, and this folder has no copy of them. Make the same call again."
        )
    return image_arrays.read(file)


def load_test_images(store: Store, manifest: Manifest, model_index: int, is_trusted: Callable[[], bool]) -> Split:
    """A model's test images in the order of evaluation. Unless they are stored, the model is loaded to read them."""
    stored = stored_images(store, manifest, model_index)
    if stored is not None:
        return stored
    if not is_trusted():
        raise InputError("Its images are read by code that came in this bundle. Read that, and add --trust-code.")
    with reopened(store, manifest, torch.device("cpu"), is_trusted=True) as run:
        return run.model_and_data(model_index).test


def _with_stored_class_names(store: Store, manifest: Manifest) -> Manifest:
    """A copy of an exported experiment's settings (`manifest`), with the class names that the original run stored.

    A zero-shot model needs them for its prompts, and the exported images are bare arrays with no class folders.
    """
    specs = []
    for spec, plan in zip(manifest.experiment.models, store.plans(manifest), strict=True):
        if plan:  # the model's stored record, unless it is missing or damaged
            spec = spec.model_copy(update={"classes": tuple(plan.class_names.values())})
        specs.append(spec)
    experiment = manifest.experiment.model_copy(update={"models": tuple(specs)})
    return manifest.model_copy(update={"experiment": experiment})


def was_given_as_object(named: Named) -> bool:
    """Whether a model or defence was passed to `bench.evaluate` as an object, so that no file can load it again."""
    return named.source.startswith("<")  # as in "<in memory>:"
