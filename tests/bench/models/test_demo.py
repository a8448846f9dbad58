import torch

from bench.data.sources import digits
from bench.models.loaders import demo
from bench.models.training.checkpoint import Checkpoint, read
from tests.helpers import cli, run


def test_the_shipped_weights_come_from_the_recipe_and_need_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFENSE_BENCH_CACHE", str(tmp_path / "empty"))
    header = read(demo.checkpoint()).header
    assert (header.training, header.data) == (demo.TRAINING, digits("train").fingerprint)
    test = digits("test")
    assert torch.equal(demo.model()(test.images(slice(100))).argmax(1), test.labels[:100])
    assert not (tmp_path / "empty").exists()


def test_results_on_a_locally_trained_model_verify_while_its_file_exists(tmp_path, monkeypatch, no_forecast):
    monkeypatch.setenv("DEFENSE_BENCH_CACHE", str(tmp_path / "cache"))
    header, tensors = read(demo.SHIPPED)
    Checkpoint(header, tensors | {"model.9.bias": tensors["model.9.bias"] + 0.1}).save(demo.cached_checkpoint())
    run("--suite", "demo", "--n", 10, "--defenses", "none", "--attacks", "pgd", "--no-audit", "--no-timing")
    assert cli("verify").status == 0
    demo.cached_checkpoint().unlink()
    assert cli("verify").status != 0
    assert cli("report").status == 0


def test_a_half_trained_model_in_the_cache_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("DEFENSE_BENCH_CACHE", str(tmp_path))
    header, tensors = read(demo.SHIPPED)
    Checkpoint(header.model_copy(update={"epochs_done": 3}), tensors).save(demo.cached_checkpoint())
    assert demo.checkpoint() == demo.SHIPPED
