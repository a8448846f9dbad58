"""Feature matching (Sabour et al., ICLR 2016), as Croce et al. (ICML 2022) use it on defences that replace the head."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attacks.base import Context
from attacks.pgd_loop import PgdRuns, cosine_schedule
from attacks.surrogates.diagnostics import SAMPLE_SIZE, transforms_input
from attacks.target import Target
from attacks.watched import Watched


@dataclass(frozen=True)
class FeatureMatching:
    """Moves an image's features to those of an image of the runner-up class, and so needs no gradient of the head."""

    runs: int = 4
    """Each aims at another image of that class, the nearest first."""
    steps: int = 25

    version: ClassVar = 1
    relies_on: ClassVar = "adapted-gradients"
    gradients: ClassVar = "direct"
    watches_base: ClassVar = True
    title: ClassVar = "feature matching"
    cost: ClassVar = (200, 100)

    def __post_init__(self) -> None:
        """Refuses a search with no run or no step."""
        if self.runs < 1 or self.steps < 1:
            raise ValueError("runs and steps must be at least 1")

    def run(self, model: Target, images: Tensor, labels: Tensor, context: Context) -> Tensor:
        """Returns, for each image, a point that fools the defence, or else the end of its last run."""
        watched = context.watched
        assert watched is not None
        if watched.features is None or not _changes_only_head(watched, images, context):
            context.findings["applied"] = False
            return images
        features = Target([watched.features], model.batcher.size)
        pool = images if watched.sample is None else torch.cat([images, watched.sample])
        pool_features = features(pool)
        wrong_logits = model.class_logits(images).nan_to_num().scatter(1, labels[:, None], -torch.inf)
        pool_classes = model.class_logits(pool).argmax(1)
        # The runner-up class comes first, then any other wrong one. Each rank outweighs every distance.
        ranks = (pool_classes != wrong_logits.argmax(1, keepdim=True)).int() + (pool_classes == labels[:, None]).int()
        distances = torch.cdist(pool_features[: len(images)], pool_features)
        guides = (distances + ranks * (1 + distances.max())).argsort(1)

        points = images.clone()
        is_broken = torch.zeros_like(labels, dtype=torch.bool)
        for guide in guides[:, : self.runs].unbind(1):
            rows = (~is_broken).nonzero()[:, 0]
            runs = PgdRuns(images[rows], images[rows])
            for size in runs.while_active(cosine_schedule(self.steps + 1, images.device)[:-1]):
                active = rows[runs.rows]
                _, _, gradient = features.gradient(runs.points, _closeness, pool_features[guide[active]])
                runs.step(context.threat, gradient, size)
                points[active] = runs.points
                is_broken[active] = model.fooled(model(runs.points), labels[active])
                runs.keep(~is_broken[active])
        return points


def _closeness(features: Tensor, guide_features: Tensor) -> Tensor:
    """Minus the L1 distance between each point's features and its guide's."""
    return -(features - guide_features).abs().sum(1)


def _changes_only_head(watched: Watched, images: Tensor, context: Context) -> bool:
    """Whether a defence hands the base model its input as it is, and makes other logits of that than a linear head.

    The gradients of a linear head, such as RFI's, are exact, so that other attacks leave this one nothing.
    """
    sample = images[:SAMPLE_SIZE]
    if watched.peek(sample) is None or transforms_input(watched, images, context.threat):
        return False
    with torch.no_grad():
        logits = watched.criterion.scores(watched.call_defense(sample))
        if torch.allclose(logits, watched.base(sample), rtol=1e-4, atol=1e-5):
            return False
        if watched.intercepting is None:
            return True
        answers = []
        for scale in (0.5, 1.5):  # a linear head's logits for these two have the real ones as their mean
            with watched.intercepting(lambda run, batch, scale=scale: scale * run(batch)):  # type: ignore[misc]
                answers.append(watched.criterion.scores(watched.call_defense(sample)))
    return not torch.allclose(answers[0] + answers[1], 2 * logits, rtol=1e-3, atol=1e-3)
