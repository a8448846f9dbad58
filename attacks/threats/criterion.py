"""What counts as broken. The judge has one criterion, and hands it to every attack in its `Target`."""

from dataclasses import dataclass

from torch import Tensor

from attacks.losses import margin

NO_PREDICTION = -1


@dataclass(frozen=True)
class Misclassification:
    """Any answer but the label."""

    def predictions(self, logits: Tensor) -> Tensor:
        """argmax alone would read NaN as class 0."""
        return logits.argmax(1).masked_fill(~logits.isfinite().all(1), NO_PREDICTION)

    def broken(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions != labels

    def clearly_broken(self, logits: Tensor, labels: Tensor, tolerance: float) -> Tensor:
        """By more than `tolerance`, a share of the logits' range."""
        spread = logits.amax(1) - logits.amin(1)
        return (margin(logits, labels) > tolerance * spread) | ~spread.isfinite()


MISCLASSIFICATION = Misclassification()
