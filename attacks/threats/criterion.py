"""What counts as broken. The judge has one criterion, and hands it to every attack in its `Target`."""

from dataclasses import dataclass

from torch import Tensor

from attacks.losses import margin

NO_PREDICTION = -1
REFUSED = -2


@dataclass(frozen=True)
class Misclassification:
    """Any answer but the label."""

    extra_columns: int = 0
    """How many of an output's last columns stand for no class."""

    def scores(self, outputs: Tensor) -> Tensor:
        """The classes' logits."""
        return outputs[:, : -self.extra_columns] if self.extra_columns else outputs

    def predictions(self, logits: Tensor) -> Tensor:
        """argmax alone would read NaN as class 0."""
        return self.scores(logits).argmax(1).masked_fill(~logits.isfinite().all(1), NO_PREDICTION)

    def broken(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return predictions != labels

    def clearly_broken(self, logits: Tensor, labels: Tensor, tolerance: float) -> Tensor:
        """By more than `tolerance`, a share of the logits' range."""
        spread = self.spread(logits)
        return (margin(self.scores(logits), labels) > tolerance * spread) | ~spread.isfinite()

    def spread(self, logits: Tensor) -> Tensor:
        scores = self.scores(logits)
        return scores.amax(1) - scores.amin(1)


@dataclass(frozen=True)
class AcceptedMistake(Misclassification):
    """A wrong class that isn't refused (Tramèr, ICML 2022). The last column refuses where it is the largest."""

    extra_columns: int = 1

    def predictions(self, logits: Tensor) -> Tensor:
        return super().predictions(logits).masked_fill(refusal(logits) > 0, REFUSED)

    def broken(self, predictions: Tensor, labels: Tensor) -> Tensor:
        return (predictions != labels) & (predictions != REFUSED)

    def clearly_broken(self, logits: Tensor, labels: Tensor, tolerance: float) -> Tensor:
        # The last column has units of its own, which large logits say nothing about.
        may_be_refused = refusal(logits) > -tolerance * self.spread(logits).clamp(max=1)
        return super().clearly_broken(logits, labels, tolerance) & ~may_be_refused


def refusal(outputs: Tensor) -> Tensor:
    """By how much a detector's last column leads: positive where it refuses."""
    return outputs[:, -1] - outputs[:, :-1].amax(1)


MISCLASSIFICATION = Misclassification()
ACCEPTED_MISTAKE = AcceptedMistake()
