"""Loads a stored experiment's models, plugins and images again: from the user's own files, or from a bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from bench.config import imports
from bench.config.experiment import Named
from bench.execution.run import Run
from bench.export.bundle import Bundle
from bench.machine import devices
from bench.store.manifest import Manifest
from bench.store.store import Store


@contextmanager
def reopened(store: Store, manifest: Manifest, device: torch.device, bundle: Bundle | None) -> Iterator[Run]:
    """Opens a stored experiment, so that its models and images can be loaded again inside the `with` block.

    They are needed to verify its results, and to rebuild its adversarial images.

    Args:
        store: The results folder.
        manifest: The experiment's stored settings.
        device: Where to run its models.
        bundle: The zip from `export` that the folder was unpacked from, if any. For an experiment that came in it, its
            files and images are used in place of the author's.
    """
    if bundle is None or not bundle.holds(manifest):
        with imports.frozen():  # each of the user's files is read once, so the code that runs is what is hashed
            yield Run.open(store, manifest, device, devices.cores())
        return
    # `redirected` makes the author's code open the exported copies, and `relocated` points the settings at them.
    with bundle.redirected(manifest), imports.frozen():
        relocated = _with_stored_class_names(store, bundle.relocated(manifest))
        yield Run.open(store, relocated, device, devices.cores(), data=partial(bundle.data, relocated))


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
