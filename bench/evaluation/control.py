"""Sets a control's threshold, so that it refuses as many of the run's clean images as its detector does."""

import torch

from attacks.target import Target
from attacks.threats.criterion import REFUSED
from bench.evaluation.judge import Judge
from bench.models.defended import DefendedModel
from defenses.base import State
from defenses.confidence import closeness
from defenses.detector import threshold_for


def matched_state(detector: DefendedModel) -> State:
    """No label plays a part, and no attacked image."""
    model_and_data = detector.model_and_data
    judge = Judge.of(detector)
    base = Target([model_and_data.undefended()], model_and_data.batch_size(detector.runtime))
    count = min(model_and_data.n, detector.traits.effort.control_images)
    refused = 0
    scores = []
    for indices in torch.arange(count).split(model_and_data.span_size(detector.runtime)):
        images, labels = model_and_data.batch(indices)
        refused += int((judge.predict(images, labels, indices) == REFUSED).sum())
        scores.append(closeness(base, images)[1])
    return {
        "threshold": threshold_for(torch.cat(scores), refused / count),
        "rate": torch.tensor(refused / count).double(),
    }
