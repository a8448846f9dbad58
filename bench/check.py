"""Tests one defence or attack against its interface."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attacks.base import Context, Threat
from attacks.transfer import HighestLoss
from bench import devices, fingerprints, fitting, preflight
from bench.defended import Defended
from bench.errors import InputError, one_line
from bench.judge import as_batches
from bench.models.classifier import Classifier, Passes
from bench.session import Session, stages_of


class Outcome(NamedTuple):
    passed: bool
    claim: str
    advice: str = ""


def check(session: Session) -> list[Outcome]:
    """Checks the experiment's attack if it has one, else its last defence."""
    outcomes: list[Outcome] = []
    with devices.arithmetic(), devices.seeded(0):
        session.check_all()
        try:
            outcomes += _check_attack(session) if session.experiment.attacks else _check_defense(session)
        except InputError:
            raise
        except Exception as error:
            outcomes.append(Outcome(False, "runs without an error", one_line(error)))
    return outcomes


def _check_defense(session: Session) -> Iterator[Outcome]:
    subject, defense, threat = session.subject(0), session.defenses[-1], session.experiment.threats[0]
    model = Classifier(copy.deepcopy(subject.network), subject.head, Passes())
    before = _snapshot(model, subject.probe)
    state = fitting.checked_state(defense.fit(model, fitting.TrainingView(session, subject, defense, threat)))
    state = {name: tensor.to(subject.device) for name, tensor in state.items()}
    yield Outcome(True, "fit returns a dict of tensors")

    defended = Defended(session, subject, defense, state)
    flags = preflight.probe(defended).flags
    images = subject.probe.clone()
    with torch.no_grad():
        defense.wrap(model, state)(images)
    yield Outcome(_snapshot(model, subject.probe) == before, "leaves the model alone", "copy it before changing it")
    yield Outcome(torch.equal(images, subject.probe), "leaves its input alone", "don't write to the images in place")
    yield Outcome(
        {"non-finite-logits", "probabilities"}.isdisjoint(flags), "returns finite logits", "no softmax, NaN or infinity"
    )
    yield Outcome(
        "randomized" not in flags or getattr(defense, "randomized", False),
        "is deterministic, or says that it isn't",
        "set `randomized = True` on the class",
    )
    yield Outcome(
        {"no-gradients", "non-finite-gradients"}.isdisjoint(flags) or hasattr(defense, "surrogate"),
        "lets gradients flow, or supplies a surrogate",
        "remove what cuts the gradient, or add `surrogate(model, state)`",
    )
    yield Outcome("batch-dependent" not in flags, "is independent of the batch", "use no statistic across images")


def _check_attack(session: Session) -> Iterator[Outcome]:
    subject, spec = session.subject(0), session.experiment.threats[0]
    model, threat = Defended(session, subject, session.defenses[0], {}), Threat(spec.norm, spec.radius)
    originals, labels = subject.probe, subject.probe_labels
    hints = HighestLoss().run(model.target("direct"), originals, labels, Context(threat, 0, subject.classes))
    context = Context(threat, 0, subject.classes, tuple(hints))
    for stage, attack in stages_of(session.experiment.attacks[0].source).items():
        results, images = [], originals.clone()
        for _ in range(2):
            with devices.seeded(0):
                target = model.target(getattr(attack, "gradients", None))
                results.append(as_batches(attack.run(target, images, labels.clone(), context), originals).clone())
        admitted = all(threat.admits(batch, originals).all() for batch in results[0])
        yield Outcome(admitted, f"{stage} stays inside [0, 1] and the eps ball", "use context.threat.project")
        yield Outcome(torch.equal(images, originals), f"{stage} leaves its input alone", "clone the images first")
        yield Outcome(
            torch.equal(*results), f"{stage} repeats under one seed", "use torch's generator, or context.seed"
        )


@torch.no_grad()
def _snapshot(model: Classifier, images: torch.Tensor) -> tuple[object, ...]:
    """The outputs too, as a hook changes no weight."""
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    with devices.seeded(0):
        return fingerprints.of_network(model.network), trainable, fingerprints.of_tensors({"": model(images.clone())})
