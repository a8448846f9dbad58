"""What a hub model's network is given, beside what its own library would give it. No weights are needed."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from bench.config.hashing import content
from bench.data import sources
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError
from bench.models.loaders import hubs
from bench.models.loaders.processors import Processor
from bench.models.loading import frozen_copy

pytestmark = pytest.mark.slow  # transformers and timm take seconds to import
SIZES = [(299, 259), (267, 299), (640, 427), (50, 61)]
REFUSED = {"imagegpt", "shieldgemma2", "siglip2", "textnet"}


@pytest.fixture
def photographs():
    """Sharp enough that a shift of one pixel, or another filter, is far above rounding."""
    Path("data/test/0").mkdir(parents=True)
    generator = np.random.default_rng(1)
    images = [Image.fromarray(generator.integers(48, 208, (h, w, 3), np.uint8)) for w, h in SIZES]
    for number, image in enumerate(images):
        image.save(f"data/test/0/{number}.png")
    return images


def split_for(published):
    return sources.load("imagenet", "data", "test", Path(), published.preprocessing)


def levels_apart(published, theirs):
    """The largest difference, in levels of 255, between `theirs` and the input that `published` gives its network.

    That network is an nn.Identity, so `published` returns its input.
    """
    ours = frozen_copy(published, "")(split_for(published).images())
    assert ours.shape == theirs.shape
    std = published.std if isinstance(published.model, nn.Identity) else published.std.flip(0)
    return 255 * float(((ours - theirs).abs() * std).max())


def published_with(processor, name="hf:org/name", channels=3):
    """An hf: model that has this image processor, and no network."""
    return hubs.with_processor(nn.Identity(), Processor(name, processor, channels))


def processed_by(processor, images):
    """The input that transformers itself would give the network."""
    return torch.cat([processor(image, return_tensors="pt")["pixel_values"] for image in images])


def test_every_architecture_of_transformers_gets_its_processors_pixels_or_is_refused_by_name(photographs):
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES as PROCESSORS
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

    classes = {name: PROCESSORS[name][max(PROCESSORS[name])] for name in CLASSIFIERS if name in PROCESSORS}
    # timm's has no defaults, and Donut's are 2,560 pixels high.
    settings = {"TimmWrapperImageProcessor": {"pretrained_cfg": {"crop_pct": 0.9}}}
    settings["DonutImageProcessor"] = {"size": {"height": 320, "width": 240}}
    apart = {}
    refusals = {}
    for kind in set(classes.values()):
        processor = getattr(transformers, kind)(**settings.get(kind, {}))
        try:
            published = published_with(processor, f"hf:{kind}")
            split_for(published).images()
        except InputError as error:
            refusals[kind] = str(error)
        else:
            apart[kind] = levels_apart(published, processed_by(processor, photographs))
    refused = {name for name, kind in classes.items() if kind in refusals}
    print(f"{len(classes) - len(refused)} equal within {max(apart.values()):.2f} levels; refused: {sorted(refused)}")
    assert {kind: levels for kind, levels in apart.items() if not levels < 2.01} == {}
    assert all(text.startswith(f"hf:{kind} ") for kind, text in refusals.items())
    assert refused >= REFUSED
    assert len(classes) - len(refused) >= 36


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),  # as microsoft/resnet-50 has it
        ("ConvNextImageProcessorPil", {"size": {"shortest_edge": 224}}),
        ("EfficientNetImageProcessor", {"rescale_factor": 1 / 127.5, "rescale_offset": True, "resample": 0}),
        ("ViTImageProcessor", {"image_mean": 0.5, "image_std": 0.25}),
        ("ViTImageProcessor", {"do_rescale": False, "do_normalize": False}),
        ("DeiTImageProcessor", {"size": {"height": 255, "width": 255}}),
        ("BitImageProcessor", {"do_resize": False}),
    ],
)
def test_a_processor_with_other_settings_gives_its_own_pixels_too(photographs, kind, settings):
    import transformers

    processor = getattr(transformers, kind)(**settings)
    assert levels_apart(published_with(processor), processed_by(processor, photographs)) < 2.01


def test_a_grey_model_gets_grey_images_and_one_that_resizes_nothing_gets_them_as_they_are(photographs):
    from transformers import ViTImageProcessor

    grey = ViTImageProcessor(image_mean=[0.1], image_std=[0.3], size={"height": 28, "width": 28})
    assert (
        levels_apart(
            published_with(grey, channels=1), processed_by(grey, [image.convert("L") for image in photographs])
        )
        < 0.01
    )
    assert published_with(ViTImageProcessor(do_resize=False)).preprocessing is None


def test_a_processor_that_bends_colours_is_refused():
    from transformers import ViTImageProcessor

    class Gamma(ViTImageProcessor):
        def __call__(self, *arguments, **keywords):
            return {"pixel_values": super().__call__(*arguments, **keywords)["pixel_values"] ** 2.2}

    with pytest.raises(InputError, match=r"hf:org/name does more .* changes colours"):
        published_with(Gamma(do_normalize=False))


def test_only_results_on_wrongly_resized_images_lose_their_keys(photographs):
    from transformers import LevitImageProcessor, ViTImageProcessor

    vit = published_with(ViTImageProcessor())
    levit = published_with(LevitImageProcessor())
    # The hashes in stored results.
    assert content.of_object(vit) == "df817ecf3cc2a9c213e02d6c"
    assert content.of_object(levit) == "572258cb9260e3d12edd09a4"
    assert tuple(vit.preprocessing) == ((224, 224), None, "bilinear")
    as_stated = sources.load("imagenet", "data", "test", Path(), Preprocessing(224, (224, 224), "bicubic"))
    again = published_with(LevitImageProcessor())
    bilinear = published_with(LevitImageProcessor(resample=2))
    fingerprint = split_for(levit).fingerprint
    assert fingerprint != as_stated.fingerprint
    assert fingerprint == split_for(again).fingerprint
    assert fingerprint != split_for(bilinear).fingerprint


def test_each_way_in_which_timm_reads_images_gives_its_pixels(photographs, monkeypatch):
    import timm

    monkeypatch.setattr(timm, "create_model", lambda *_, **__: nn.Identity())
    monkeypatch.setattr(hubs, "_hub_file", lambda *_: "")
    names = timm.list_pretrained()
    monkeypatch.setattr(timm, "list_pretrained", lambda: names)
    configs = {name: timm.get_pretrained_cfg(name).to_dict() for name in names}
    classifiers = [name for name, cfg in configs.items() if cfg["num_classes"] and "hf_hub_filename" not in cfg]
    ways = {name: timm.data.resolve_data_config(pretrained_cfg=configs[name]) for name in classifiers}
    one_model_per_way = {str(way): name for name, way in ways.items()}
    for name in one_model_per_way.values():
        theirs = torch.stack([timm.data.create_transform(**ways[name])(image) for image in photographs])
        assert levels_apart(hubs.load(f"timm:{name}"), theirs) < 0.01, name
    for name in configs.keys() - {*classifiers}:
        with pytest.raises(InputError, match=f"timm:{name} is not a trained classifier"):
            hubs.load(f"timm:{name}")
    print(f"{len(one_model_per_way)} ways, for {len(classifiers)} of {len(configs)} models")
    assert len(one_model_per_way) > 50


def test_a_timm_model_whose_authors_had_another_file_format_loads_the_hubs_file(monkeypatch):
    import timm

    name = "vit_tiny_patch16_224"
    assert timm.get_pretrained_cfg(name).custom_load
    weights = timm.create_model(name).state_dict()
    save_file(weights, "model.safetensors")
    monkeypatch.setattr(hubs, "_hub_file", lambda _, file: file)
    torch.testing.assert_close(hubs.load(f"timm:{name}").model.state_dict(), weights)
