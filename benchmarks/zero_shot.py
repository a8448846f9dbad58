"""Attacks written for `ttc` and `clipure`, and their authors' kind: python -m benchmarks.zero_shot --help

It writes a file for each, which `--attacks examples@file=` judges.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from attacks import losses
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest, threat_of
from defenses.base import Model
from defenses.clipure import CliPure
from defenses.ttc import Ttc


class HandMadePgd(NamedTuple):
    """Linf PGD from the clean image, on a loss of a surrogate's logits."""

    surrogate: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]
    step_sizes: list[float]
    """One for each step, in units of eps."""

    def perturb(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        """Adversarial examples from Linf PGD on the surrogate's loss, with no random start: the last iterate.

        The surrogate is the differentiable model that is attacked. Each of `step_sizes` is in units of `eps`.
        """
        perturbed = images
        for step_size in self.step_sizes:
            perturbed = perturbed.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.loss(self.surrogate(perturbed), labels).sum(), perturbed)
            perturbed = perturbed.detach() + step_size * eps * gradient.sign()
            perturbed = perturbed.clamp(images - eps, images + eps).clamp(0, 1)
        return perturbed


def attacks_on(model: Model) -> dict[str, HandMadePgd]:
    """Three PGD attacks that test two defences of CLIP, CLIPure and TTC (a test-time counterattack), on `model`.

    "authors" ignores the defence, as its authors' evaluation does. The other two are adaptive, and go through the
    defence that they name. Each key also names the file that the attack's examples are saved in.
    """
    counterattacked = Ttc().wrap(model, {})  # TTC learns nothing, so its fitted state is empty
    clipure = CliPure()
    # CLIPure's fit only embeds the prompts with the class left blank, so it needs no training data.
    blank_embedding = clipure.fit(model, None)["blank"]

    def purified_logits(images: Tensor) -> Tensor:
        """The logits under the defence CLIPure, rewritten so that an adaptive attack gets their full gradient.

        CLIPure steps each embedding towards that of a prompt with no class, and detaches the steps. This doesn't.
        """
        embedding = model.features(images)
        for _ in range(clipure.steps):
            # The gradient, along the unit sphere, of the cosine with that prompt's embedding.
            direction = F.normalize(blank_embedding - (embedding @ blank_embedding)[:, None] * embedding)
            embedding = F.normalize(embedding + clipure.step_size * direction)
        return model.head(embedding)

    fading_sizes = np.linspace(1, 0.2, 16).tolist()  # PGD's step sizes, in units of eps
    return {
        "authors": HandMadePgd(model, losses.cross_entropy, [1.0] * 10),
        "clipure": HandMadePgd(purified_logits, losses.margin, fading_sizes[::3]),
        # TTC is random, so each step sees fresh noise. The gradient is taken at the counterattacked image.
        "ttc": HandMadePgd(counterattacked, losses.margin, fading_sizes),
    }


def main(batch_size: int = 4) -> None:
    """Runs hand-written attacks on two defences of CLIP, and saves each one's examples as NAME.npz.

    The files go in the working directory. `--attacks examples@file=NAME.npz` then scores the defences on them.
    """
    parser = parser_with_run_options(__doc__, ("models", "dataset", "data", "eps", "device"))
    # The run is never started. It only loads the model and images that the options name.
    run = Contest(vars(parser.parse_args())).draft()
    model_and_data = run.loader[0]
    eps = threat_of(run).eps
    images, labels = model_and_data.batch(slice(model_and_data.n))
    torch.manual_seed(0)
    for name, attack in attacks_on(model_and_data.undefended()).items():
        batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
        examples = torch.cat([attack.perturb(*batch, eps) for batch in batches])
        np.savez(f"{name}.npz", images=examples.cpu().numpy())
        print(f"Wrote {name}.npz", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
