"""One block of a curve: the search proposes, and each example is cut to the shortest that the judge accepts."""

import numpy as np
import torch
from torch import Tensor

from attacks.base import Context, Threat
from attacks.search import line
from bench.evaluation.accuracy import lengths_of, metered, propose
from bench.evaluation.judge import Judge, perturbed
from bench.evaluation.task import Task
from bench.store.cell_folder import ALONE, RADIUS, Block, Examples

VERSION = 1
# A last step past the boundary, so that the example holds under other rounding.
MARGIN = 5e-4


class _Shortest:
    """The shortest example so far for each of some images, which are right when clean."""

    def __init__(self, judge: Judge, images: Tensor, labels: Tensor, indices: Tensor, threat: Threat) -> None:
        self._judge = judge
        self._images = images
        self._labels = labels
        self._indices = indices
        self._threat = threat
        self.deltas = torch.zeros_like(images)
        self.predictions = labels.clone()
        self.votes = torch.full_like(labels, judge.draws)

    @property
    def broken(self) -> Tensor:
        return self.predictions != self._labels

    @property
    def radii(self) -> np.ndarray:
        return np.where(self.broken.cpu().numpy(), lengths_of(self.deltas, self._threat), np.inf)

    def offer(self, points: Tensor) -> None:
        limits = torch.where(self.broken, self._threat.geometry.length(self.deltas), self._threat.eps)
        line.shortest(self._keep_if_broken, self._threat.geometry, self._images, points, limits)

    def add_margin(self) -> None:
        if len(rows := self.broken.nonzero()[:, 0]):
            images = self._images[rows]
            self._keep_if_broken(rows, self._threat.project(images + (1 + MARGIN) * self.deltas[rows], images))

    def _keep_if_broken(self, rows: Tensor, points: Tensor) -> Tensor:
        labels = self._labels[rows]
        verdicts = self._judge.assess(points, self._images[rows], labels, self._threat, self._indices[rows.cpu()])
        broken = self._judge.broken(verdicts.predictions, labels)
        self.deltas[rows[broken]] = verdicts.deltas[broken]
        self.predictions[rows[broken]] = verdicts.predictions[broken]
        if verdicts.votes is not None:
            self.votes[rows[broken]] = verdicts.votes[broken]
        return broken


def run(task: Task) -> tuple[Block, Examples | None]:
    (images, labels, indices) = task.clean()
    judge = task.judge
    costs = dict[str, float]()
    with metered(task.model, task.seed, costs):
        predictions, votes = judge.vote(images, labels, indices)
    block = Block(labels.cpu().numpy(), predictions.cpu().numpy(), costs)
    block.votes = votes.cpu().numpy() if judge.counts_votes else None
    block.values = {name: np.zeros(len(labels)) for name in (RADIUS, ALONE)}
    if not len(right := np.flatnonzero(block.predictions == block.labels)):
        return block, None
    images = images[right]
    labels = labels[right]
    indices = indices[right]
    threat = Threat(task.row.threat.norm, task.cell.up_to)
    guide = task.cell.undefended
    hints = (_examples_of(task, guide.key, images, indices),) if guide else ()
    found = propose(
        task, images, labels, indices, Context(threat, task.seed, task.model.model_and_data.classes, hints), costs
    )
    shortest = _Shortest(judge, images, labels, indices, threat)
    with metered(task.model, task.seed + 1, costs):
        for points in (*found, *hints):
            shortest.offer(points)
        block.values[ALONE][right] = shortest.radii
        for key in task.cell.needs:
            shortest.offer(_examples_of(task, key, images, indices))
        shortest.add_margin()
    block.values[RADIUS][right] = shortest.radii
    block.predictions[right] = shortest.predictions.cpu().numpy()
    if block.votes is not None:
        block.votes[right] = np.minimum(block.votes[right], shortest.votes.cpu().numpy())
    if guide and not task.manifest.experiment.evidence:  # the undefended model's are needed all the same
        return block, None
    deltas = shortest.deltas[shortest.broken].cpu().numpy()
    return block, Examples(indices[shortest.broken.cpu()].numpy(), deltas, deltas[:0])


def _examples_of(task: Task, key: str, images: Tensor, indices: Tensor) -> Tensor:
    """The clean image stands where that cell has none."""
    folder = task.store.cell(key)
    deltas = torch.zeros(images.shape)
    for examples in filter(None, map(folder.examples, folder.covering(*task.span))):
        _, ours, theirs = np.intersect1d(indices.numpy(), examples.indices, return_indices=True)
        deltas[ours] = torch.from_numpy(examples.deltas[theirs])
    return perturbed(images, deltas.to(images))
