import torch

from attacks.threats.criterion import ACCEPTED_MISTAKE, NO_PREDICTION, REFUSED
from reports import constants

# Right, wrong, wrong but refused, right but refused, NaN, and wrong with a refusal within rounding.
OUTPUTS = torch.tensor([[2, 0, 1], [0, 2, 1], [0, 2, 3], [2, 0, 3], [torch.nan, 0, 1], [0, 2, 2 - 1e-6]])
LABELS = torch.zeros(6, dtype=torch.long)


def test_only_an_accepted_mistake_breaks_an_image():
    predictions = ACCEPTED_MISTAKE.predictions(OUTPUTS)
    assert predictions.tolist() == [0, 1, REFUSED, REFUSED, NO_PREDICTION, 1]
    assert ACCEPTED_MISTAKE.broken(predictions, LABELS).tolist() == [False, True, False, False, True, True]
    assert ACCEPTED_MISTAKE.clearly_broken(OUTPUTS, LABELS, 1e-4).tolist() == [False, True, False, False, True, False]


def test_reports_read_the_same_codes():
    assert constants.NO_PREDICTION == NO_PREDICTION
    assert constants.REFUSED == REFUSED
