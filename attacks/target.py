"""The model under attack, as attacks see it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue

import torch
from torch import Tensor

from attacks.batching import Batcher
from attacks.effort import FULL_EFFORT, Effort
from attacks.threats.criterion import MISCLASSIFICATION, Misclassification

Logits = Callable[[Tensor], Tensor]
Around = Callable[[], AbstractContextManager[object]]
FLOAT32_TOLERANCE = 1e-4


class Target:
    """Logits and input gradients for a batch of any size. Missing or non-finite gradients read as zero.

    `replicas` are copies of one model, one for each thread. `draws` evaluations are averaged per call.
    `tolerance` is the share of the logits' range by which a mistake must be made to survive being judged afresh.
    With `whole`, it gets whole batches of `batch_size`, then the rest.
    `effort` is how much work it can afford. `misleading` says that its gradients can't be trusted.
    `rough` is the same model in a faster and less precise arithmetic, if there is one.
    """

    def __init__(
        self,
        replicas: Sequence[Logits],
        batch_size: int,
        draws: int = 1,
        tolerance: float = FLOAT32_TOLERANCE,
        whole: bool = False,
        effort: Effort = FULL_EFFORT,
        criterion: Misclassification = MISCLASSIFICATION,
        misleading: bool = False,
        rough: "Target | None" = None,
    ) -> None:
        self.batcher = Batcher(batch_size, len(replicas), whole)
        self.draws = draws
        self.tolerance = tolerance
        self.effort = effort
        self.criterion = criterion
        self.misleading = misleading
        self.rough = rough
        self._idle: SimpleQueue[Logits] = SimpleQueue()
        for replica in replicas:
            self._idle.put(replica)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits. Differentiable, in one piece, if `images` require a gradient."""
        if images.requires_grad and torch.is_grad_enabled():
            return self._model(images) + 0 * images.flatten(1)[:, :1]
        return self.batcher.map(self._logits, images)[0]

    def gradient(
        self, images: Tensor, loss: Callable[..., Tensor], *arguments: Tensor, around: Around = nullcontext
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, `loss(logits, *arguments)` and its gradient. A loss with k columns gives k gradients an image.

        Each forward pass runs inside `around()`, on whichever thread it runs.
        """

        def piece(images: Tensor, *arguments: Tensor) -> tuple[Tensor, ...]:
            draws = [self._differentiate(images, loss, arguments, around) for _ in range(self.draws)]
            return tuple(_mean(list(parts)) for parts in zip(*draws, strict=True))

        logits, losses, gradients = self.batcher.map(piece, images, *arguments)
        return logits, losses, gradients

    def scores(self, outputs: Tensor) -> Tensor:
        """What a search climbs: the classes' logits, without a detector's last column."""
        return self.criterion.scores(outputs)

    def on_scores(self, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """A loss of the scores, as one of the outputs."""
        return lambda outputs, *arguments: loss(self.scores(outputs), *arguments)

    def class_logits(self, images: Tensor) -> Tensor:
        return self.scores(self(images))

    @property
    def refuses(self) -> bool:
        return bool(self.criterion.extra_columns)

    def broken(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Which images these logits break, however narrowly."""
        return self.criterion.broken(self.criterion.predictions(logits), labels)

    def fooled(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Which images are broken beyond doubt, so that an attack may leave them."""
        return self.criterion.clearly_broken(logits, labels, self.tolerance)

    def _model(self, images: Tensor) -> Tensor:
        replica = self._idle.get()
        try:
            return replica(images.clone())  # it may work in place
        finally:
            self._idle.put(replica)

    @torch.no_grad()
    def _logits(self, images: Tensor) -> tuple[Tensor]:
        return (_mean([self._model(images) for _ in range(self.draws)]),)

    @torch.enable_grad()
    def _differentiate(
        self, images: Tensor, loss: Callable[..., Tensor], arguments: tuple[Tensor, ...], around: Around
    ) -> tuple[Tensor, Tensor, Tensor]:
        images = images.detach().requires_grad_()
        with around():
            logits = self._model(images)
        losses = loss(logits, *arguments)
        totals = losses.sum(0).view(-1)
        gradients = [_backward(total, images, keep_graph=len(totals) > 1) for total in totals]
        return logits.detach(), losses.detach(), gradients[0] if losses.dim() == 1 else torch.stack(gradients, 1)


def _backward(total: Tensor, images: Tensor, keep_graph: bool) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(images)
    (gradient,) = torch.autograd.grad(total, images, retain_graph=keep_graph, materialize_grads=True)
    return gradient.contiguous().nan_to_num(0.0, 0.0, 0.0)


def _mean(draws: list[Tensor]) -> Tensor:
    return draws[0] if len(draws) == 1 else torch.stack(draws).mean(0)
