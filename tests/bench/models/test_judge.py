import pytest
import torch

from attacks.base import Threat
from attacks.target import Target
from bench.models.judge import Judge
from tests.helpers import PLUGINS, run


def test_the_judge_counts_only_candidates_inside_the_ball_and_the_box():
    judge = Judge(Target([lambda images: torch.cat([torch.full_like(images, 0.6), (images - 0.5).abs() + 0.55], 1)], 9))
    images, labels = torch.tensor([[0.5], [0.5], [0.5], [0.5]]), torch.zeros(4, dtype=torch.long)
    candidates = torch.tensor([[0.6], [0.6001], [torch.nan], [1.1]])
    for norm in ("Linf", "L2"):
        verdicts = judge.assess(candidates, images, labels, Threat(norm, 0.1))
        assert (verdicts.predictions.tolist(), verdicts.rejected) == ([1, 0, 0, 0], 3)
    assert judge.assess(candidates, images, labels, Threat("Linf", 0.9)).predictions.tolist() == [1, 1, 0, 0]


def test_eot_averages_its_gradients_and_the_judge_takes_several_draws(toy, no_forecast, short_search):
    flags = ["--n", 50, "--attacks", "eot@draws=1,eot@draws=3", "--defenses", f"{PLUGINS}:HonestNoise@sigma=0"]
    passes = run(*toy, *flags)["HonestNoise@sigma=0"]["passes"]
    assert passes["clean"]["forward"] == 9 * 50
    # With no noise the search is the same, so only the draws tell the three apart. The hints cost each the same.
    one, three, default = (passes[name]["backward"] for name in ("eot@draws=1", "eot@draws=3", "eot"))
    assert (default - one) / (three - one) == pytest.approx(7 / 2, rel=0.2)


def test_gradients_are_averaged_over_the_draws():
    slopes = iter([1.0, 2.0, 6.0])
    model = Target([lambda images: next(slopes) * images], 10, draws=3)
    assert model.gradient(torch.ones(1, 1), lambda logits: logits[:, 0])[2].item() == 3


def test_a_random_model_needs_a_majority_of_draws():
    draws = iter(torch.eye(3)[torch.tensor([[0, 0, 1], [0, 1, 2], [1, 2, 2]])])
    judge = Judge(Target([lambda images: next(draws)], 10), draws=3)
    assert judge.predict(torch.zeros(3, 1), torch.zeros(3, dtype=torch.long)).tolist() == [0, 1, 2]
