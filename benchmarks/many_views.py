"""`mta` and `r-tpt` under their authors' attack, and under one written for each: python -m benchmarks.many_views

A prediction embeds 64 views, so each point is judged on one draw. The counts so far are printed after every image.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from attacks import losses
from benchmarks.command_line import parser_with_run_options
from benchmarks.contest import Contest, threat_of
from benchmarks.zero_shot import HandMadePgd
from defenses.base import Model
from defenses.mta import Mta
from defenses.r_tpt import RTpt
from defenses.views import embedded_views


def written_attacks(model: Model, views: int = 5, steps: int = 10) -> dict[str, HandMadePgd]:
    """For each defence, PGD on the margin that averages over a few fresh views at each step (EOT)."""
    mode_seeking = Mta(views).wrap(model, {})

    def through_mean_shift(images: Tensor) -> Tensor:
        """MTA's logits on the few views, plus the views' mean, which keeps a gradient for those that it ignores."""
        embeddings = embedded_views(model, images, views)
        return mode_seeking.classify(embeddings) + model.head(embeddings.mean(1))

    def over_crops(images: Tensor) -> Tensor:
        """The crops' mean logits under the untuned prompt. R-TPT gives an attacked image's own view little weight."""
        return model.head(embedded_views(model, images, views)[:, 1:].mean(1))

    sizes = np.linspace(0.6, 0.15, steps).tolist()
    surrogates = {"mta": through_mean_shift, "r-tpt": over_crops}
    return {name: HandMadePgd(_in_bf16(each), losses.margin, sizes) for name, each in surrogates.items()}


def _in_bf16(surrogate: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A surrogate at half the cost. Its examples are judged in float32."""

    def logits(images: Tensor) -> Tensor:
        """The surrogate's logits, computed in bf16."""
        with torch.autocast(images.device.type, torch.bfloat16):
            return surrogate(images).float()

    return logits


def main() -> None:
    """Prints how many images each classifier gets right when clean, and also under each attack."""
    parser = parser_with_run_options(__doc__, ("models", "dataset", "data", "eps", "device"), default_n=8)
    run = Contest(vars(parser.parse_args())).draft()
    model_and_data = run.loader[0]
    model = model_and_data.undefended()
    eps = threat_of(run).eps
    defended = {"mta": Mta().wrap(model, {}), "r-tpt": RTpt().wrap(model, {})}
    authors = HandMadePgd(_in_bf16(model), losses.cross_entropy, [0.25] * 10)
    written = written_attacks(model)

    @torch.no_grad()
    def right_on(point: Tensor, label: Tensor) -> set[str]:
        """The classifiers that get one point right. The two defences share its views."""
        embeddings = embedded_views(model, point, Mta().views)
        logits = {name: module.classify(embeddings) for name, module in defended.items()}
        logits["none"] = model.head(embeddings[:, 0])
        return {name for name, each in logits.items() if each.argmax(1) == label}

    torch.manual_seed(0)
    counts = Counter[tuple[str, str]]()
    for index in range(model_and_data.n):
        image, label = model_and_data.batch(slice(index, index + 1))
        clean = right_on(image, label)
        right = {"clean": clean, "authors": clean and clean & right_on(authors.perturb(image, label, eps), label)}
        attacked = clean & written.keys()
        right["written"] = {
            name for name in attacked if name in right_on(written[name].perturb(image, label, eps), label)
        }
        counts.update((name, column) for column, names in right.items() for name in names)
        print(f"Of {index + 1}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
