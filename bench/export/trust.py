"""Tells which of a bundle's models and defences load without running its code, and asks before any other does."""

import sys

from bench.config import baselines, registry
from bench.config.experiment import DEMO_MODEL, ModelSpec, Named
from bench.config.model_specs import CHECKPOINT_SUFFIX, is_from_zoo
from bench.errors import say
from bench.export.bundle import Bundle
from bench.store.manifest import Manifest
from bench.store.store import Store

WITHHELD = "<withheld>"
"""The source of a model that may not be loaded. It loads nothing."""
_NO_DEFENSE = Named(label=WITHHELD, source="none")


def needs_no_code(named: Named) -> bool:
    """Whether a model is bare weights for one of our architectures, or a defence is built in and loads no model."""
    if isinstance(named, ModelSpec):
        is_zoo_id = is_from_zoo(named.source) and not named.source.startswith("<")
        return named.source == DEMO_MODEL or named.source.endswith(CHECKPOINT_SUFFIX) or is_zoo_id
    parts = [
        (name, map(registry.normalised_name, parameters))
        for name, parameters in map(registry.split, named.parts or [named.source])
    ]
    return all(name in registry.DEFENSES.built_in and not {"model", "source"} & set(keys) for name, keys in parts)


def without_code(manifest: Manifest, keeps_any: bool) -> Manifest:
    """An experiment's settings with `WITHHELD` for all that would run code, or without `keeps_any` for everything."""
    experiment = manifest.experiment
    models = [
        spec if keeps_any and needs_no_code(spec) else spec.model_copy(update={"source": WITHHELD})
        for spec in experiment.models
    ]
    defenses: list[Named] = []
    for named in experiment.defenses:
        detector = baselines.detector_of(named)  # a control is built from its detector
        is_kept = needs_no_code(named) and (detector is None or defenses[detector].label != WITHHELD)
        defenses.append(named if is_kept else _NO_DEFENSE)
    changes = {"models": tuple(models), "defenses": tuple(defenses), "attacks": ()}
    return manifest.model_copy(update={"experiment": experiment.model_copy(update=changes)})


def is_given(store: Store, manifests: list[Manifest], trust_code: bool) -> bool:
    """Whether the code of these experiments may run: the folder is no bundle, or `trust_code`, or a yes at a terminal.

    Without a terminal, the code is only listed.
    """
    bundle = Bundle.at(store)
    if bundle is None or trust_code:
        return True
    sources: list[str] = []
    for manifest in manifests:
        is_held = bundle.holds(manifest)
        experiment = (bundle.relocated(manifest) if is_held else manifest).experiment
        for named in (*experiment.models, *experiment.defenses):
            if not is_held or not needs_no_code(named):
                sources += named.parts or [named.source]
        sources += [spec.data for spec in experiment.models if spec.data and not is_held]
    if not sources:
        return False
    files = [str(file) for file in sorted(store.root.glob("files/**/*")) if file.is_file()]
    for title, lines in (("This bundle's author wants to run", dict.fromkeys(sources)), ("with the files", files)):
        if lines:
            say(f"{title}:\n" + "\n".join(f"  {line if line.isprintable() else ascii(line)}" for line in lines))
    if not sys.stdin or not sys.stdin.isatty():
        return False
    print("That code can do anything that you can. Run it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
