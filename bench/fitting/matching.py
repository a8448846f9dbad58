"""Sets a control's threshold, so that it refuses as many of the run's clean images as its detector does."""

import torch

from attacks.target import Target
from attacks.threats.criterion import REFUSED
from bench.measuring.judge import Judge
from bench.models.defended import Defended
from defenses.base import State
from defenses.confidence import closeness
from defenses.detector import threshold_for

MAX_IMAGES, MAX_IF_SLOW = 1000, 20


def matched_state(detector: Defended) -> State:
    """No label plays a part, and no attacked image."""
    subject, judge = detector.subject, Judge.of(detector)
    base = Target([subject.undefended()], subject.batch_size(detector.runtime))
    count, refused, scores = min(subject.n, MAX_IF_SLOW if detector.traits.slow else MAX_IMAGES), 0, []
    for indices in torch.arange(count).split(subject.span_size(detector.runtime)):
        images, labels = subject.batch(indices)
        refused += int((judge.predict(images, labels, indices) == REFUSED).sum())
        scores.append(closeness(base, images)[1])
    return {
        "threshold": threshold_for(torch.cat(scores), refused / count),
        "rate": torch.tensor(refused / count).double(),
    }
