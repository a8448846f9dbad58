"""Attacks written for `ttc` and `clipure`, and their authors' kind: python -m benchmarks.zero_shot --help

It writes a file for each, which `--attacks examples@file=` judges.
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks import losses
from benchmarks.compare import contest_from_arguments
from defenses.base import Model
from defenses.clipure import CliPure
from defenses.ttc import Ttc

Loss = Callable[[Tensor, Tensor], Tensor]


def pgd(loss: Loss, images: Tensor, labels: Tensor, eps: float, sizes: list[float]) -> Tensor:
    points = images
    for size in sizes:
        (gradient,) = torch.autograd.grad(loss(points := points.detach().requires_grad_(), labels).sum(), points)
        points = (points.detach() + size * eps * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    return points


def attacks_on(model: Model) -> dict[str, tuple[Loss, list[float]]]:
    """Each one's loss, and its steps in units of eps."""
    counterattacked = Ttc().wrap(model, {})
    settings = CliPure()
    blank = settings.fit(model, None)["blank"]

    def purified(images: Tensor) -> Tensor:
        """With each step's own gradient."""
        embedding = model.features(images)
        for _ in range(settings.steps):
            step = F.normalize(blank - (embedding @ blank)[:, None] * embedding)
            embedding = F.normalize(embedding + settings.step_size * step)
        return model.head(embedding)

    fading = np.linspace(1, 0.2, 16).tolist()
    return {
        "authors": (lambda x, y: losses.cross_entropy(model(x), y), [1.0] * 10),
        "clipure": (lambda x, y: losses.margin(purified(x), y), fading[::3]),
        # A fresh draw for each step, and the gradient at the counterattacked image.
        "ttc": (lambda x, y: losses.margin(counterattacked(x), y), fading),
    }


def main() -> None:
    run = contest_from_arguments(__doc__, ("models", "dataset", "data", "eps", "device")).draft()
    model_and_data = run.loader[0]
    eps = run.experiment.threats[0].radius
    images, labels = model_and_data.batch(slice(model_and_data.n))
    torch.manual_seed(0)
    for name, (loss, sizes) in attacks_on(model_and_data.undefended()).items():
        points = [pgd(loss, *batch, eps, sizes) for batch in zip(images.split(4), labels.split(4), strict=True)]
        np.savez(f"{name}.npz", images=torch.cat(points).cpu().numpy())
        print(f"Wrote {name}.npz", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
