"""A notebook gets all that the commands give: adversarial images, single images' results, tables, plots and MLflow."""

import gc
import io
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import bench
from attacks import losses
from tests import helpers, models
from tests.helpers import MODELS, PLUGINS, cli, refusal, robust, run
from tests.plugins import Blinkers

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
IMAGES = helpers.IMAGES[:60]
LABELS = helpers.LABELS[:60]
FRAGILE = robust(models.fragile())[:60]
WON = int(np.flatnonzero(robust()[:60] & ~FRAGILE)[0])
QUICK = {"attacks": "fast", "eps": 0.03, "audit": False, "timing": False, "quiet": True}


def compared(**options):
    return bench.compare(models.fragile(), IMAGES, LABELS, defenses={"<b>Ours": Blinkers()}, **QUICK | options)


def stored(toy, *flags):
    named = ["--models", f"{MODELS}:fragile", "--defenses", f"Ours={PLUGINS}:Blinkers"]
    run(*toy, *named, "--attacks", "fast", "--n", 60, "--no-audit", "--no-timing", *flags)
    return bench.Results.load("results")


class Rounded(nn.Sequential):
    def forward(self, images):
        return self[0]((255 * images).round() / 255)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.14)])
def test_attack_leaves_exactly_the_closed_forms_images(norm, eps, capfd):
    model = models.linear()
    adversarial = bench.attack(model, IMAGES, LABELS, eps=eps, norm=norm)
    is_robust = helpers.provably_robust(model[1], IMAGES, LABELS, norm, eps)
    assert 0 < is_robust.sum() < 60
    assert np.array_equal(model(adversarial).argmax(1) == LABELS, is_robust)
    assert torch.equal(adversarial[is_robust], IMAGES[is_robust])
    assert (adversarial - IMAGES).flatten(1).norm({"Linf": np.inf, "L2": 2}[norm], dim=1).max() <= eps * (1 + 1e-4)
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_attack_leaves_a_training_loop_as_it_was():
    model = nn.Sequential(nn.BatchNorm2d(1, momentum=1), nn.Dropout(), models.linear()).train()
    model[2][1].weight.grad = torch.ones(10, 36)
    images = IMAGES.double().requires_grad_()
    states = torch.get_rng_state(), random.getstate()
    with torch.no_grad():
        adversarial = bench.attack(model, images, LABELS, eps=0.03)
    assert (adversarial.dtype, adversarial.shape, adversarial.requires_grad) == (images.dtype, images.shape, False)
    assert all(layer.training for layer in model.modules())
    assert model[0].num_batches_tracked == 0
    assert model[2][1].weight.grad.eq(1).all()
    assert model[2][1].bias.grad is None
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


@pytest.mark.slow
def test_attack_is_not_fooled_by_a_model_that_hides_its_gradients():
    model = Rounded(models.linear())
    is_right = (model(bench.attack(model, IMAGES, LABELS, eps=0.03)).argmax(1) == LABELS).numpy()
    surely_broken = ~helpers.provably_robust(model[0][1], IMAGES, LABELS, "Linf", 0.03 - 1 / 255)
    assert surely_broken.any()
    assert not is_right[surely_broken].any()


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (IMAGES.numpy(), {}, "floating-point tensor"),
        (IMAGES.permute(0, 2, 3, 1), {}, "channels second"),
        (IMAGES, {"eps": [0.01, 0.02]}, "one norm, eps and seed"),
        (IMAGES - 0.5, {}, r"\[0, 1\]"),
    ],
)
def test_attack_refuses_what_it_cannot_return_alike(images, options, message):
    with pytest.raises(bench.InputError, match=message):
        bench.attack(models.linear(), images, LABELS, **options)


def test_examples_and_samples_say_how_each_image_was_broken(capfd):
    results = compared()
    assert capfd.readouterr() == ("", "")
    images, labels, indices = results.examples("none")
    model = models.fragile()
    is_right = (model(IMAGES).argmax(1) == LABELS).numpy()
    assert np.array_equal(indices, np.flatnonzero(is_right & ~FRAGILE))
    broken = results.samples.query("defense == 'none' and attack == 'fast'").dropna(subset="broken_by")
    assert list(broken["index"]) == indices.tolist()
    assert set(broken["broken_by"]) == {"fast"}
    assert np.allclose(broken["distance"], (images - IMAGES[indices]).flatten(1).abs().amax(1), atol=1e-6)
    assert np.allclose(broken["margin"], losses.margin(model(images), labels).detach(), atol=1e-4)
    assert (broken["margin"] > 0).all()


def test_results_show_the_answer_and_keep_a_label_as_text():
    results = compared()
    assert "seems to help" in repr(results)
    for page in (results._repr_html_(), results.explain("<b>Ours")._repr_html_(), results.to_html()):
        assert "&lt;b&gt;Ours" in page
        assert "<b>Ours" not in page


def test_python_and_the_commands_give_the_same(toy):
    results = stored(toy)
    assert results.to_latex("clean,worst") == cli("report", "--format", "latex", "--columns", "clean,worst").out
    assert results.to_markdown(["clean"]) == cli("report", "--format", "markdown", "--columns", "clean").out
    assert repr(results) == cli("report").out
    assert results.to_text(details=True) == cli("report", "--details").out != repr(results)
    assert "Leave out --format" in helpers.refusal("report", "--details", "--format", "csv")
    assert results.table.equals(bench.load("results"))
    assert np.allclose(results.samples["margin"], helpers.samples(without=())["margin"], equal_nan=True)
    assert f"{results.explain('ours')}\n" == cli("explain", "ours").out
    undefended_file, _ = cli("report", "--format", "examples").out.split()
    assert np.array_equal(results.examples("none").images, np.load(undefended_file)["images"])


def test_explain_gives_the_figures_behind_a_verdict(toy):
    text = stored(toy).explain("Ours").text
    assert f"wins {(robust()[:60] & ~FRAGILE).sum()} of the 60 images and loses 0" in text
    assert "The verdict is unverified, as it was not audited" in text
    assert "It is the baseline" in cli("explain", "none").out


def test_explain_pictures_an_image_that_the_defence_has_won(toy):
    stored(toy)
    *lines, last = cli("explain", "Ours", WON).out.splitlines()
    assert lines[:2] == [f"Image {WON} shows class {LABELS[WON]}.", "Ours gets it right, and it resists fast."]
    assert lines[2].startswith("none is broken by fast")
    assert "The Linf distance is 0.03." in lines[2]
    assert Image.open(last.removeprefix("The picture is ").rstrip(".")).size == (720, 264)


def test_explain_asks_which_row_is_meant(toy):
    results = stored(toy, "--eps", "0.02,0.03")
    assert "Choose one row" in refusal("explain", "Ours", 3)
    assert "Did you mean Ours" in refusal("explain", "Our")
    assert "isn't among the 60" in refusal("explain", "Ours", 60, "--eps", 0.02)
    assert "has no such row" in refusal("explain", "Ours", "--eps", 0.5)
    assert results.explain("Ours").text.count("The verdict is") == 2
    assert len(results.examples("none", eps=0.02).images) < len(results.examples("none", eps="3/100").images)


def test_a_sorted_sets_examples_go_by_the_users_indices():
    order = helpers.LABELS[:200].argsort(stable=True)
    images, labels = helpers.IMAGES[order], helpers.LABELS[order]
    results = bench.compare(models.fragile(), images, labels, **QUICK)
    found = results.examples("none")
    assert (found.images - images[found.indices]).abs().max() < 0.0301
    assert "is broken by" in results.explain("none", int(found.indices[-1])).text


def test_a_plot_is_shown_and_saved():
    results = compared(timing=True)
    assert Image.open(io.BytesIO(results.plot("tradeoff")._repr_png_())).width > 400
    results.plot("stages").save("stages.pdf")
    assert Path("stages.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(bench.InputError, match="nothing for the plot curve"):
        results.plot("curve")


@pytest.mark.slow
def test_mlflow_outlasts_results_that_were_kept_in_no_folder():
    results = compared()
    folder = results._store.root
    uri = results.log_to_mlflow()
    del results
    gc.collect()
    assert not folder.exists()
    assert len(helpers.mlflow_runs(uri)) == 2
    assert list(Path("results").rglob("report.html"))


def test_evaluate_warns_of_a_failed_row_with_its_cause():
    def broken(images):
        raise KeyError("no such filter")

    with pytest.warns(UserWarning, match="no such filter"):
        table = bench.evaluate(models.linear(), IMAGES, LABELS, defenses=[broken], **QUICK)
    assert isinstance(table, pd.DataFrame)
