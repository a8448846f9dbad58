"""Fits a detector's control: a plain threshold on confidence that refuses as many clean images as the detector."""

import torch

from attacks.target import Target
from attacks.threats.criterion import REFUSED
from bench.evaluation.judge import Judge
from bench.models.defended import DefendedModel
from defenses.base import State
from defenses.confidence import closeness
from defenses.detector import threshold_for


def matched_state(detector: DefendedModel) -> State:
    """Fits a plain threshold on the undefended model's confidence, to refuse as many clean test images as `detector`.

    That is the control which a detector should beat. Returns the state for the `confidence` defence. Neither the labels
    nor any attacked image affect the threshold.
    """
    model_and_data = detector.model_and_data
    judge = Judge.of(detector)
    base = Target([model_and_data.undefended()], model_and_data.batch_size(detector.runtime))
    count = min(model_and_data.n, detector.traits.effort.control_images)  # fewer for a slow detector
    refused = 0
    scores = []
    for indices in torch.arange(count).split(model_and_data.span_size(detector.runtime)):
        images, labels = model_and_data.batch(indices)
        refused += int((judge.predict(images, labels, indices) == REFUSED).sum())
        _, batch_scores = closeness(base, images)  # the second logit minus the top one, so higher is less sure
        scores.append(batch_scores)
    rate = refused / count
    return {"threshold": threshold_for(torch.cat(scores), rate), "rate": torch.tensor(rate).double()}
