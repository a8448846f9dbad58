"""Release 0.2 had a second judge for random defences, and kept both on the defended model."""

from dataclasses import dataclass

from torch import Tensor

from attacks.base import Threat
from attacks.target import Target
from bench.measuring.judge import GROUP, RANDOM_DRAWS, Batches, Judge, Verdicts
from bench.models.defended import Defended
from bench.models.model_and_data import ModelAndData


@dataclass(frozen=True)
class DrawJudge:
    model: Target
    subject: ModelAndData
    seed: int
    obeys_seed: bool
    group: int = GROUP
    draws: int = RANDOM_DRAWS

    def predict(self, indices: Tensor, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self._judge().vote(points, labels, indices)

    def assess(self, candidates: Tensor, indices: Tensor, images: Tensor, labels: Tensor, threat: Threat) -> Verdicts:
        return self._judge().assess(candidates, images, labels, threat, indices)

    def _judge(self) -> Judge:
        batches = Batches(lambda rows: self.subject.batch(rows)[0], self.group, shared=self.model.batcher.whole)
        return Judge(self.model, self.draws, batches, self.seed, self.obeys_seed)


def _judge(defended: Defended) -> Judge:
    if "_judge" not in vars(defended):
        vars(defended)["_judge"] = Judge(defended.deployed(), defended.draws)
    found: Judge = vars(defended)["_judge"]
    return found


def _draw_judge(defended: Defended) -> DrawJudge:
    declared, traits = defended.declared.predicts_in_batches_of, defended.traits
    group = declared or (1 if traits.slow else GROUP)
    target = Target([defended.module()], group, whole=declared is not None)
    return DrawJudge(target, defended.subject, defended.runtime.seed, traits.obeys_seed, group, defended.draws)


judge, draw_judge = property(_judge), property(_draw_judge)
