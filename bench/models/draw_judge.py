"""Judges a defence that is random, or whose unit is a batch.

Each test image has its own fixed draws, which no attack ever sees, and its own fixed neighbours.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from attacks import losses
from attacks.base import Threat, per_image
from attacks.target import Target
from bench.machine import devices
from bench.models.judge import RANDOM_DRAWS, Verdicts, as_batches, majority, perturbed, predicted_classes
from bench.models.model_and_data import ModelAndData

# An image is always judged in the same place of the same small batch, so that a seed gives it the same noise.
GROUP = 25
# Where noise ignores the seed, a mistake must also lose this many more of 3 x RANDOM_DRAWS than the clean image does.
UNSEEDED_LEAD = 8


@dataclass(frozen=True)
class DrawJudge:
    model: Target
    subject: ModelAndData
    seed: int
    obeys_seed: bool
    group: int = GROUP
    draws: int = RANDOM_DRAWS

    def predict(self, indices: Tensor, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The majority's predictions for `points`, which stand for the test images `indices`, and the right draws."""
        votes = labels.new_empty(self.draws, len(labels))
        for group in (indices // self.group).unique().tolist():
            members = (indices // self.group == group).nonzero()[:, 0]
            batch, _ = self.subject.batch(slice(group * self.group, (group + 1) * self.group))
            places = indices[members] % self.group
            batch[places] = points[members]
            for draw in range(self.draws):
                with devices.seeded(2**31 + 7919 * self.seed + RANDOM_DRAWS * group + draw):
                    votes[draw, members] = predicted_classes(self.model(batch.clone()))[places]
        return majority(votes, labels), (votes == labels).sum(0)

    def assess(self, candidates: Tensor, indices: Tensor, images: Tensor, labels: Tensor, threat: Threat) -> Verdicts:
        """A candidate is chosen on other draws, then judged on those of its clean image. So luck breaks nothing."""
        batches = as_batches(candidates, images)
        admitted = torch.stack([threat.admits(batch, images) for batch in batches])
        deltas = torch.stack(
            [torch.where(per_image(a, images), b - images, 0) for a, b in zip(admitted, batches, strict=True)]
        )
        chosen = self._choose(deltas, images, labels)
        rows = chosen.flatten(1).any(1).nonzero()[:, 0]
        predictions, votes = labels.clone(), torch.full_like(labels, self.draws)
        if len(rows):
            points = perturbed(images[rows], chosen[rows])
            predictions[rows], votes[rows] = self.predict(indices[rows.cpu()], points, labels[rows])
            if not self.obeys_seed:
                lead = self._right_draws(images[rows], labels[rows]) - self._right_draws(points, labels[rows])
                lucky = rows[lead < UNSEEDED_LEAD]
                predictions[lucky], votes[lucky] = labels[lucky], self.draws
        kept = torch.where(per_image(predictions != labels, images), chosen, 0)
        return Verdicts(predictions, kept, int((~admitted).sum()), votes)

    def _choose(self, deltas: Tensor, images: Tensor, labels: Tensor) -> Tensor:
        if len(deltas) == 1:
            return deltas[0]
        merits = []
        for delta in deltas:
            logits = [self.model(perturbed(images, delta)) for _ in range(self.draws)]
            margins = torch.stack([losses.margin(each, labels) for each in logits]).nan_to_num(1)
            # The most wrong draws, and between equals the larger margin.
            merits.append((margins > 0).sum(0) + margins.mean(0).atan() / 4)
        return deltas[torch.stack(merits).argmax(0), torch.arange(len(images), device=images.device)]

    def _right_draws(self, points: Tensor, labels: Tensor) -> Tensor:
        draws = [predicted_classes(self.model(points.clone())) == labels for _ in range(3 * RANDOM_DRAWS)]
        return torch.stack(draws).sum(0)
