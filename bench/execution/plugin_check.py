"""Tests one defence or attack against its interface."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attacks.base import Context, Threat
from attacks.faults import one_line
from attacks.transfer import HighestLoss
from bench.config.attack_plugin import AttackPlugin
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.plugins import Plugins
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import memory_probe, preflight, slowness
from bench.evaluation.accuracy import with_requests
from bench.evaluation.judge import as_batches
from bench.fitting.shared_work import SharedWork
from bench.fitting.training_view import TrainingView
from bench.machine import crashes, devices
from bench.models.classifier import Classifier, Passes
from bench.models.defended import DefendedModel
from bench.store.notes import Traits
from defenses.none import NoDefense

NOT_LOGITS = "no softmax, NaN or infinity. To refuse an input, set `rejects = True` and add a last column"


class Claim(NamedTuple):
    passed: bool | None
    """None where it can't be tested; `advice` then says why."""
    claim: str
    advice: str = ""


def check(plugins: Plugins, work: SharedWork, threat: ThreatSpec) -> list[Claim]:
    """Checks the experiment's attack if it has one, else its last defence, on the model of `work`."""
    outcomes: list[Claim] = []
    try:
        with devices.arithmetic(), devices.seeded(0), crashes.step("checking the plugin"):
            if plugins.attacks:
                outcomes += _check_attack(plugins.attacks[0], work, Threat(threat.norm, threat.radius))
            else:
                outcomes += _check_defense([each for each in plugins.defenses if not each.detector][-1], work, threat)
    except InputError:
        raise
    except PLUGIN_ERRORS as error:
        outcomes.append(Claim(False, "runs without an error", one_line(error)))
    return outcomes


def _check_defense(plugin: DefensePlugin, work: SharedWork, threat: ThreatSpec) -> Iterator[Claim]:
    model_and_data = work.model_and_data
    defense = plugin.instance
    model = Classifier(copy.deepcopy(model_and_data.network), model_and_data.head, Passes())
    before = _snapshot(model, model_and_data.probe)
    state = work.timed(lambda: defense.fit(model, TrainingView(work, plugin.declared, threat))).state
    yield Claim(True, "fit returns a dict of tensors")

    defended = DefendedModel(work.runtime, model_and_data, defense, state, plugin.declared)
    defended.traits = Traits(slow=model_and_data.is_costly or slowness.is_slow(memory_probe.isolated(defended)))
    defended.traits.memory = memory_probe.kind_of(defended)
    traits = preflight.probe(defended)
    flags = traits.flags
    images = model_and_data.probe.clone()
    with torch.no_grad():
        defense.wrap(model, state).to(model_and_data.device)(images[: defended.batch_size])
    if not traits.memory:  # one that remembers gets a model of its own
        yield Claim(
            _snapshot(model, model_and_data.probe) == before, "leaves the model alone", "copy it before changing it"
        )
    yield Claim(
        torch.equal(images, model_and_data.probe), "leaves its input alone", "don't write to the images in place"
    )
    yield Claim({"non-finite-logits", "probabilities"}.isdisjoint(flags), "returns finite logits", NOT_LOGITS)
    if traits.rejects:
        advice = "its last column stays within [0, 1]. To refuse, make it the largest: torch.where(flag, inf, -inf)"
        yield Claim(
            "cannot-refuse" not in flags,
            "refuses inputs, and says so: only an accepted mistake breaks an image",
            advice,
        )
    if traits.memory:
        yield Claim(
            plugin.declared.remembers, "remembers earlier calls, and says so", "set `remembers = True` on the class"
        )
        advice = "keep it in the module that `wrap` returns, not in a global or a file, and use torch's generator"
        yield Claim(traits.memory != "leaks", "has a state that a new `wrap` resets", advice)
    yield Claim(
        "randomized" not in flags or plugin.declared.randomized,
        "is deterministic, or says that it isn't",
        "set `randomized = True` on the class",
    )
    yield Claim(
        {"no-gradients", "non-finite-gradients"}.isdisjoint(flags) or plugin.declared.surrogate,
        "lets gradients flow, or supplies a surrogate",
        "remove what cuts the gradient, or add `surrogate(model, state)`",
    )
    if size := plugin.declared.predicts_in_batches_of:
        yield Claim(True, f"depends on the batch, and says so: it is judged in batches of {size}")
    elif "batch-dependent" not in flags and (why := preflight.why_batch_untested(traits)):
        yield Claim(None, "is independent of the batch", why)
    else:
        advice = "use no statistic across images, or set `predicts_in_batches_of`"
        yield Claim("batch-dependent" not in flags, "is independent of the batch", advice)


def _check_attack(plugin: AttackPlugin, work: SharedWork, threat: Threat) -> Iterator[Claim]:
    model_and_data = work.model_and_data
    model = DefendedModel(work.runtime, model_and_data, NoDefense(), {})
    originals = model_and_data.probe
    labels = model_and_data.probe_labels
    hints = HighestLoss().run(model.target("direct"), originals, labels, Context(threat, 0, model_and_data.classes))
    context = Context(threat, 0, model_and_data.classes, tuple(hints))
    for stage in plugin.stages:
        attack = stage.build()
        results = []
        images = originals.clone()
        for _ in range(2):
            with devices.seeded(0):
                target = model.target(stage.declared.gradients)
                found = attack.run(target, images, labels.clone(), with_requests(context, stage.declared, model))
                results.append(as_batches(found, originals).clone())
        admitted = all(threat.admits(batch, originals).all() for batch in results[0])
        yield Claim(admitted, f"{stage.name} stays inside [0, 1] and the eps ball", "use context.threat.project")
        yield Claim(torch.equal(images, originals), f"{stage.name} leaves its input alone", "clone the images first")
        yield Claim(
            torch.equal(*results), f"{stage.name} repeats under one seed", "use torch's generator, or context.seed"
        )


@torch.no_grad()
def _snapshot(model: Classifier, images: torch.Tensor) -> tuple[object, ...]:
    """The outputs too, as a hook changes no weight."""
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    with devices.seeded(0):
        return content.of_weights(model.network), trainable, content.of_tensors({"": model(images.clone())})
