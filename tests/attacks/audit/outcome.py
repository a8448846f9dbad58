"""Runs one attack of the audit on a defence of the toy images."""

from typing import NamedTuple

import torch

from attacks.base import Context, Threat
from tests.helpers import IMAGES, LABELS, defended_by

COUNT = 40


class Outcome(NamedTuple):
    robust: int
    applied: bool


def outcome_of(attack, defense, network):
    """How many of the first COUNT images resist the attack, and whether it applied."""
    defended = defended_by(defense, network)
    images = IMAGES[:COUNT]
    labels = LABELS[:COUNT]
    context = Context(Threat("Linf", 0.03), 0, 10, watched=defended.watched())
    model = defended.target("direct")
    candidates = attack.run(model, images, labels, context).view(-1, *images.shape)
    for points in candidates:
        assert context.threat.admits(points, images).all()
    is_robust = torch.stack([model(points).argmax(1) == labels for points in (images, *candidates)]).all(0)
    return Outcome(int(is_robust.sum()), context.findings.get("applied", True))
