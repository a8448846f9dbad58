"""Tests one defence or attack against its interface, for the `check` command."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from attacks.base import Context, Threat
from attacks.faults import one_line
from attacks.transfer import HighestLoss
from bench.config.attack_plugin import AttackPlugin
from bench.config.declarations import DefenseDeclaration
from bench.config.defense_plugin import DefensePlugin
from bench.config.experiment import ThreatSpec
from bench.config.hashing import content
from bench.config.plugins import Plugins
from bench.errors import PLUGIN_ERRORS, InputError
from bench.evaluation import memory_probe, preflight, slowness
from bench.evaluation.accuracy import with_declared_needs
from bench.evaluation.judge import as_batches
from bench.fitting.shared_work import SharedWork
from bench.fitting.training_view import TrainingView
from bench.machine import crashes, devices
from bench.models.classifier import Classifier, Passes
from bench.models.copies import deep_copy
from bench.models.defended import DefendedModel
from bench.store.notes import Traits
from defenses.none import NoDefense
from reports.analysis import flags


class RuleOutcome(NamedTuple):
    """Whether a plugin keeps to one rule of its interface."""

    rule: str
    passed: bool | None
    """None where the rule can't be tested."""
    advice: str = ""
    """How to mend a plugin that fails, or why the rule can't be tested."""
    is_flag: bool = False
    """Whether the `rule` is a flag that a run would give the plugin, and the `advice` what that means."""


def check(plugins: Plugins, work: SharedWork, threat: ThreatSpec) -> list[RuleOutcome]:
    """Tests a defence or attack against each rule of its interface, for the `check` command.

    An error in the plugin ends the tests, and counts as a broken rule.

    Args:
        plugins: The plugin is the first attack among these, or with no attack the last defence.
        work: The model and the data to test it on.
        threat: The norm and eps that a defence is fitted for, or that an attack must keep within.
    """
    outcomes: list[RuleOutcome] = []
    try:
        # The arithmetic and seed are fixed so that results repeat. `step` makes a crash of the process an error.
        with devices.arithmetic(), devices.seeded(0), crashes.step("checking the plugin"):
            if plugins.attacks:
                tests = _check_attack(plugins.attacks[0], work, Threat(threat.norm, threat.radius))
            else:
                # For comparison with a user's detector, the harness adds a defence that refuses images of low
                # confidence. Only that one has `detector` set, and it isn't the one to check.
                users_defenses = [defense for defense in plugins.defenses if not defense.detector]
                tests = _check_defense(users_defenses[-1], work, threat)
            for outcome in tests:  # one by one, so that those before an error are kept
                outcomes.append(outcome)
    except InputError:
        raise  # bad options or data are no fault of the plugin
    except PLUGIN_ERRORS as error:
        outcomes.append(RuleOutcome("runs without an error", passed=False, advice=one_line(error)))
    return outcomes


def _check_defense(plugin: DefensePlugin, work: SharedWork, threat: ThreatSpec) -> Iterator[RuleOutcome]:
    """Fits and runs a defence, and yields whether it keeps to each rule that the `check` command lists.

    `work` holds the model and data to test it on. It gets a copy of that model, as one rule is not to change it.
    """
    model_and_data = work.model_and_data
    defense = plugin.instance
    # The model as a defence gets it: with its last linear layer (`head`) located, and a counter of its passes.
    model = model_and_data.as_base(deep_copy(model_and_data.network), Passes())
    model_before = _snapshot(model, model_and_data.probe_images)
    # `timed` runs the fit under the run's seed, and raises unless it returns a dict of tensors or None.
    state = work.timed(lambda: defense.fit(model, TrainingView(work, plugin.declared, threat))).state
    yield RuleOutcome("fit returns a dict of tensors", passed=True)

    defended = DefendedModel(work.runtime, model_and_data, defense, state, plugin.declared)
    # The trial of randomness and gradients (`find_traits`) must first know whether the defence is very slow, and
    # whether it keeps state between calls (`memory`). Its work is counted on a copy, so that its state stays fresh.
    defended.traits = Traits(slow=slowness.is_slow(memory_probe.isolated(defended)))
    defended.traits.memory = memory_probe.memory_kind(defended)
    if defended.traits.memory == "leaks":  # no other rule can be tested on it, and a run refuses it
        yield from _check_memory(defended.traits, plugin.declared)
        return
    traits = preflight.find_traits(defended)

    # One call on a few test images shows whether it changes them or the model.
    images = model_and_data.probe_images.clone()
    with torch.no_grad():
        wrapped = defense.wrap(model, state).to(model_and_data.device)
        wrapped(images[: defended.batch_size])
    if not traits.memory:  # a defence that remembers gets a model of its own, and may change it
        yield RuleOutcome(
            "leaves the model alone",
            passed=_snapshot(model, model_and_data.probe_images) == model_before,
            advice="copy it before changing it",
        )
    yield RuleOutcome(
        "leaves its input alone",
        passed=torch.equal(images, model_and_data.probe_images),
        advice="don't write to the images in place",
    )
    yield from _check_outputs(traits)
    yield from _check_declarations(traits, plugin.declared)
    yield _check_batch_dependence(traits, plugin.declared)
    for flag in traits.flags:
        yield RuleOutcome(flag, passed=True, advice=flags.EXPLANATIONS[flag], is_flag=True)


@torch.no_grad()
def _snapshot(model: Classifier, images: torch.Tensor) -> tuple[object, ...]:
    """A value that differs once a defence has changed `model`: its weights, which are trainable, and its outputs.

    The outputs on `images` are needed because a hook changes no weight.
    """
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    with devices.seeded(0):
        weights_hash = content.of_weights(model.network)
        outputs_hash = content.of_tensors({"": model(images.clone())})
    return weights_hash, trainable, outputs_hash


def _check_outputs(traits: Traits) -> Iterator[RuleOutcome]:
    """Yields the `check` command's findings on whether a defence returns logits, and whether it is a detector.

    `traits` is what a trial of the defence on a few images showed.
    """
    yield RuleOutcome(
        "returns finite outputs",
        passed="non-finite-logits" not in traits.flags,
        advice="no NaN or infinity. To refuse an input, set `rejects = True` and add a last column",
    )
    if traits.rejects:  # a detector, whose extra last logit means "refuse"
        yield RuleOutcome("refuses inputs, and says so: only an accepted mistake breaks an image", passed=True)


def _check_memory(traits: Traits, declared: DefenseDeclaration) -> Iterator[RuleOutcome]:
    """Yields the `check` command's findings on a defence whose `traits` show that it keeps state between calls."""
    if traits.memory:
        yield RuleOutcome(
            "remembers earlier calls, and says so",
            passed=declared.remembers,
            advice="set `remembers = True` on the class",
        )
        yield RuleOutcome(
            "has a state that a new `wrap` resets",
            passed=traits.memory != "leaks",  # "leaks": the state lies outside the module
            advice="keep it in the module that `wrap` returns, not in a global or a file, and use torch's generator",
        )


def _check_declarations(traits: Traits, declared: DefenseDeclaration) -> Iterator[RuleOutcome]:
    """Yields the `check` command's findings on whether a defence's class declares what it was seen to do.

    `traits` is what a trial on a few images showed: state kept between calls, randomness, or missing gradients.
    """
    yield from _check_memory(traits, declared)
    yield RuleOutcome(
        "is deterministic, or says that it isn't",
        passed=not traits.randomized or declared.randomized,
        advice="set `randomized = True` on the class",
    )
    yield RuleOutcome(
        "lets gradients flow, or supplies a surrogate",
        # Probabilities that round to 0 and 1 have no gradient, though nothing cuts it.
        passed=not traits.lacks_gradients or declared.surrogate or traits.gives_probabilities,
        advice="remove what cuts the gradient, or add `surrogate(model, state)`",
    )


def _check_batch_dependence(traits: Traits, declared: DefenseDeclaration) -> RuleOutcome:
    """The `check` command's finding on whether a defence's output on one image ignores the rest of its batch.

    A defence that depends on the batch passes only if it has `declared` the batch size to judge it at.
    """
    if size := declared.predicts_in_batches_of:
        return RuleOutcome(f"depends on the batch, and says so: it is judged in batches of {size}", passed=True)
    rule = "is independent of the batch"
    if traits.batch_dependent:
        return RuleOutcome(rule, passed=False, advice="use no statistic across images, or set `predicts_in_batches_of`")
    if why_untested := preflight.why_batch_untested(traits):
        return RuleOutcome(rule, passed=None, advice=why_untested)
    return RuleOutcome(rule, passed=True)


def _check_attack(plugin: AttackPlugin, work: SharedWork, threat: Threat) -> Iterator[RuleOutcome]:
    """Yields whether an attack keeps to each rule that the `check` command lists.

    Each of its stages runs twice on the undefended model of `work`, to see that one seed gives one result.
    """
    model_and_data = work.model_and_data
    model = DefendedModel(work.runtime, model_and_data, NoDefense(), {})
    originals = model_and_data.probe_images
    labels = model_and_data.probe_labels
    seed = 0
    plain_context = Context(threat, seed, model_and_data.classes)
    # An attack may start from transfer examples, so PGD on the model's own gradients makes some, as in a real run.
    transfer_examples = HighestLoss().run(model.target("direct"), originals, labels, plain_context)
    context = Context(threat, seed, model_and_data.classes, tuple(transfer_examples))
    for stage in plugin.stages:
        attack = stage.build()
        images = originals.clone()
        attempts = []
        for _ in range(2):
            with devices.seeded(seed):
                # It gets the kind of gradients, and any extra models, that its class declares.
                target = model.target(stage.declared.gradients)
                found = attack.run(target, images, labels.clone(), with_declared_needs(context, stage.declared, model))
                attempts.append(as_batches(found, originals).clone())
        first, second = attempts
        yield RuleOutcome(
            f"{stage.name} stays inside [0, 1] and the eps ball",
            passed=all(threat.admits(candidates, originals).all() for candidates in first),
            advice="use context.threat.project",
        )
        yield RuleOutcome(
            f"{stage.name} leaves its input alone",
            passed=torch.equal(images, originals),
            advice="clone the images first",
        )
        yield RuleOutcome(
            f"{stage.name} repeats under one seed",
            passed=torch.equal(first, second),
            advice="use torch's generator, or context.seed",
        )
