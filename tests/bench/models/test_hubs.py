from pathlib import Path

import pytest
import torch
from PIL import Image

from bench.data import sources
from bench.models.classifier import find_head
from bench.models.loaders import hubs
from bench.models.loading import frozen_copy
from tests import helpers
from tests.helpers import photograph, refusal, run


@pytest.mark.parametrize("name", ["Debenedetti2022Light_XCiT-S12", "Standard_R50", "torchvision:resnet18"])
def test_weights_that_cannot_be_fetched_are_refused_by_name(name, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    monkeypatch.setenv("TORCH_HOME", "empty")
    message = refusal("run", "--models", name, "--dataset", "imagenet", "--data", ".")
    assert name in message
    if name.startswith("torchvision:"):
        assert "resnet18-f37072fd.pth in empty/hub/checkpoints" in message


def test_torchvisions_cache_is_read_and_its_normalisation_put_inside(monkeypatch):
    import torchvision

    plain = torchvision.models.resnet18().eval()
    weights = torchvision.models.ResNet18_Weights.DEFAULT
    monkeypatch.setattr(type(weights), "get_state_dict", lambda *_, **__: plain.state_dict())
    photograph("data/val/n01440764/a.JPEG")
    ours = frozen_copy(hubs.load("torchvision:resnet18"), "")
    images = sources.load("imagenet", "data", "test", Path(), ours.preprocessing).images()
    theirs = plain(weights.transforms()(Image.open("data/val/n01440764/a.JPEG"))[None])
    torch.testing.assert_close(ours(images), theirs)
    assert find_head(ours, images).path == "model.fc"


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("timm:resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("hf:google/vit-base-patch16-224", "google/vit-base-patch16-224"),
    ],
)
@pytest.mark.slow
def test_with_no_network_and_no_cache_a_hub_model_says_what_to_fetch(name, repository):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty", "HF_HUB_CACHE": "empty"}
    result = helpers.finish(helpers.start("run", "--models", name, "--data", ".", env=offline))
    assert result.status == 2
    assert f"hf download {repository}" in result.err


@pytest.mark.slow
def test_timms_resnet18_on_real_photographs(shared):
    flags = ["--models", "timm:resnet18.a1_in1k", "--data", shared / "data/imagenet", "--preprocess", "Res256Crop224"]
    assert run(*flags, "--attacks", "none")["none"]["correct"] == {"clean": 168}


@pytest.mark.slow
def test_a_transformers_model_gives_its_own_pipelines_logits(shared):
    import transformers

    name = "google/vit-base-patch16-224"
    data = shared / "data/imagenet"
    ours = frozen_copy(hubs.load(f"hf:{name}"), name)
    split = sources.load("imagenet", str(data), "test", Path(), ours.preprocessing)
    photographs = [Image.open(data / "val" / path).convert("RGB") for path in split.files.paths[:2]]
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photographs, return_tensors="pt")
    torch.testing.assert_close(ours(split.images(slice(2))), ours.model(**inputs).logits, atol=0.05, rtol=0)
    assert find_head(ours, split.images(slice(1))).path == "model.classifier"
