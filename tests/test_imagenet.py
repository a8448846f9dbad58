"""Photographs that stream from disk, ImageNet's labels and zoo, and classifiers from the model hubs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from bench.data import class_names, sources
from bench.data.preprocessing import NAMED
from bench.errors import InputError
from bench.experiment import suite
from bench.fitting import shared_work
from bench.models.classifier import find_head
from bench.models.loaders import hubs, zoo
from bench.models.loading import frozen_copy
from tests import helpers, models
from tests.helpers import refusal, run


def photograph(path, size=(300, 400), seed=0, mode="RGB"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8))
    coarse.resize(size, Image.Resampling.BICUBIC).convert(mode).save(path, "JPEG")


def validation_folder(pattern):
    """RobustBench's 5,000 files and one more, as links to three photographs."""
    for seed, (size, mode) in enumerate([((333, 500), "RGB"), ((500, 200), "L"), ((90, 120), "CMYK")]):
        photograph(f"{seed}.jpg", size, seed, mode)
    for index, entry in enumerate([*class_names.robustbench_images(), ("n01440764", "other.JPEG")]):
        (link := Path("data", pattern.format(*entry))).parent.mkdir(parents=True, exist_ok=True)
        os.link(f"{index % 3}.jpg", link)


def test_pixels_and_labels_equal_those_of_robustbenchs_loader():
    validation_folder("val/{0}/{1}")
    for wnid in class_names.wnids():  # its labels shift unless every class has a folder
        Path("data/val", wnid).mkdir(exist_ok=True)
    library = zoo._robustbench()
    assert {*NAMED, None} == library.data.PREPROCESSINGS.keys()
    xcit = zoo.ZooModel.find("Debenedetti2022Light_XCiT-S12", "imagenet", "Linf", Path())
    enums = library.model_zoo.enums
    pairs = [(NAMED[name], library.data.PREPROCESSINGS[name]) for name in NAMED]
    arguments = enums.BenchmarkDataset.imagenet, enums.ThreatModel.Linf, xcit.name, None
    for ours, theirs in [*pairs, (xcit.preprocessing, library.data.get_preprocessing(*arguments))]:
        images, labels = library.data.load_imagenet(12, "data", theirs)
        split = sources.load("imagenet", "data", "test", Path(), ours).labelled_for(1000)
        assert len(split) == 5000
        assert torch.equal(split.images(slice(12)), images)
        assert torch.equal(split.labels[:12], labels)


@pytest.mark.parametrize(
    ("pattern", "data"), [("val/{1}", "data"), ("ILSVRC/Data/CLS-LOC/val/{1}", "data"), ("val/{0}/{1}", "data/val")]
)
def test_the_validation_folder_as_people_have_it(pattern, data):
    validation_folder(pattern)
    photograph(Path("data", pattern).parents[pattern.count("{") - 1].with_name("test") / "unlabelled.JPEG")
    split = sources.load("imagenet", data, "test", Path(), NAMED["Res224"]).labelled_for(1000)
    assert split.labels.tolist() == [class_names.wnids()[wnid] for wnid, _ in class_names.robustbench_images()]


def test_a_subset_of_the_classes_gets_their_own_numbers_unless_the_model_has_only_those():
    for seed, wnid in enumerate(["n01440764", "n02102040", "n03888257"]):
        photograph(f"data/Val/{wnid}/a.jfif", (200 + seed, 300), seed)
    split = sources.load("imagenet", "data", "test", Path())
    assert split.shape == (3, 224, 224)
    assert split.labelled_for(1000).labels.tolist() == [0, 217, 701]
    assert split.labelled_for(3).labels.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match=r"3 class folders.*10 outputs"):
        split.labelled_for(10)


def test_a_changed_photograph_or_preprocessing_changes_the_fingerprint():
    def fingerprint(name):
        return sources.load("imagenet", "data", "test", Path(), NAMED[name]).fingerprint

    photograph("data/val/n01440764/a.JPEG")
    before = fingerprint("Res224")
    assert fingerprint("Res224") == before != fingerprint("Crop288")
    photograph("data/val/n01440764/a.JPEG", seed=1)
    assert fingerprint("Res224") != before


def test_imagenet_has_its_own_radius():
    for flags in ({"models": "timm:resnet18"}, {"models": "Salman2020Do_R18", "dataset": "imagenet"}):
        assert suite.resolve(None, flags)[0].threats[0].eps == "4/255"
    assert "Give --eps" in refusal("run", "--models", "timm:resnet18", "--norm", "L2")
    assert "Add --dataset imagenet" in refusal("run", "--models", "Salman2020Do_R18")


def write_checkpoint(entry, prefix):
    """Every number of a tensor is the same, so that the file is tiny."""
    weights = entry.architecture().state_dict()
    constant = {
        prefix + key.removeprefix("model."): torch.tensor(0.01).expand(value.shape)
        if value.is_floating_point()
        else value
        for key, value in weights.items()
        if not key.startswith("normalize.")
    }
    (file,) = entry.files
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": constant}, file)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("Salman2020Do_R18", "module.model."),
        ("Singh2023Revisiting_ViT-S-ConvStem", ""),
        ("Singh2023Revisiting_ConvNeXt-T-ConvStem", ""),
        ("Liu2023Comprehensive_Swin-B", "module."),
        ("Mo2022When_ViT-B", ""),
        ("Peng2023Robust", "module."),
        ("Xu2024MIMIR_Swin-B", ""),
    ],
)
@pytest.mark.slow
def test_each_family_of_the_zoo_loads_from_the_cache(name, prefix):
    entry = zoo.ZooModel.find(name, "imagenet", "Linf", Path("models"))
    write_checkpoint(entry, prefix)
    model = frozen_copy(entry.load(), name)
    assert all((parameter == 0.01).all() for parameter in model.parameters())
    assert model(torch.rand(1, 3, 224, 224)).shape == (1, 1000)
    assert entry.preprocessing in NAMED.values()


@pytest.mark.parametrize("name", ["Debenedetti2022Light_XCiT-S12", "Standard_R50", "torchvision:resnet18"])
def test_weights_that_cannot_be_fetched_are_refused_by_name(name, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setenv("TORCH_HOME", "empty")
    message = refusal("run", "--models", name, "--dataset", "imagenet", "--data", ".")
    assert name in message
    assert ":" not in name or "resnet18-f37072fd.pth in empty/hub/checkpoints" in message


def test_torchvisions_cache_is_read_and_its_normalisation_put_inside(monkeypatch):
    import torchvision

    plain, weights = torchvision.models.resnet18().eval(), torchvision.models.ResNet18_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: plain.state_dict())
    photograph("data/val/n01440764/a.JPEG")
    ours = frozen_copy(hubs.load("torchvision:resnet18"), "")
    images = sources.load("imagenet", "data", "test", Path(), ours.preprocessing).images()
    theirs = plain(weights.transforms()(Image.open("data/val/n01440764/a.JPEG"))[None])
    torch.testing.assert_close(ours(images), theirs)
    assert find_head(ours, images).path == "model.fc"


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:google/vit-base-patch16-224"])
@pytest.mark.slow
def test_with_no_network_and_no_cache_a_hub_model_says_what_to_fetch(name):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty", "HF_HUB_CACHE": "empty"}
    result = helpers.finish(helpers.start("run", "--models", name, "--data", ".", env=offline))
    assert result.status == 2
    assert f"hf download {name.replace('hf:', '').replace(':', '/')}" in result.err


@pytest.mark.slow
def test_timms_resnet18_on_real_photographs(shared):
    flags = ["--models", "timm:resnet18.a1_in1k", "--data", shared / "data/imagenet", "--preprocess", "Res256Crop224"]
    assert run(*flags, "--attacks", "none")["none"]["correct"] == {"clean": 168}


@pytest.mark.slow
def test_a_transformers_model_gives_its_own_pipelines_logits(shared):
    import transformers

    name, data = "google/vit-base-patch16-224", shared / "data/imagenet"
    ours = frozen_copy(hubs.load(f"hf:{name}"), name)
    split = sources.load("imagenet", str(data), "test", Path(), ours.preprocessing)
    photographs = [Image.open(data / "val" / path).convert("RGB") for path in split.files.paths[:2]]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photographs, return_tensors="pt")
    torch.testing.assert_close(ours(split.images(slice(2))), ours.model(**inputs).logits, atol=0.05, rtol=0)
    assert find_head(ours, split.images(slice(1))).path == "model.classifier"


TINY = """
import torch
from torch import nn

def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(48, 2))
"""


@pytest.mark.slow
@pytest.mark.extra
def test_memory_does_not_follow_the_number_of_images():
    Path("net.py").write_text(TINY)
    photograph("one.jpg", (224, 224))
    for index in range(600):
        (link := Path(f"data/test/{index % 2}/{index}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        os.link("one.jpg", link)
    peaks = []
    for n in (200, 600):
        flags = f"run --models net.py:model --data data --n {n} --attacks pgd@steps=1 --no-tracking --workers 1"
        process = helpers.start(*flags.split(), stdout=subprocess.DEVNULL, stderr=sys.__stderr__)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        peaks.append(usage.ru_maxrss)
        shutil.rmtree("results")
    # One copy of the 400 further images would take 240 MB.
    assert peaks[1] - peaks[0] < 100_000


def test_features_in_parts_give_the_same_fit_and_a_subset_another(toy, monkeypatch):
    images, labels = models.toy_data(2500, seed=1)
    np.savez("toy/train.npz", images=images, labels=labels)
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi@k=1,rfi-opt@grid=1@holdout=5"]

    def weights(out, *more):
        run(*flags, *more, out=out)
        states = map(load_file, Path(out).glob("fitted/*"))
        return sorted(state["eigenvalues"].sum().item() for state in states if "weight" in state)

    whole = weights("whole")
    monkeypatch.setattr(shared_work, "FEATURES_AT_ONCE", 1)
    assert weights("parts") == pytest.approx(whole, rel=1e-12)
    assert len(list(Path("parts/fitted").iterdir())) == len(list(Path("whole/fitted").iterdir())) + 2
    assert weights("whole-again", "--train-n", 100) != pytest.approx(whole, rel=1e-6)
    assert "has 2,500 images" in refusal("run", *flags, "--train-n", 2501)
