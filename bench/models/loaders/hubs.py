"""Published classifiers by name: timm:NAME, torchvision:NAME and hf:ORG/NAME."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from bench.data.preprocessing import Preprocessing
from bench.errors import InputError, one_line, unknown

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}


class Published(nn.Module):
    """With its normalisation inside."""

    version: ClassVar = 1

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float], own: Preprocessing) -> None:
        super().__init__()
        self.model, self.preprocessing, self.class_numbers = model, own, dict[str, int]()
        self.mean, self.std = (nn.Buffer(torch.tensor(values).view(-1, 1, 1)) for values in (mean, std))

    def forward(self, images: Tensor) -> Tensor:
        output = self.model((images - self.mean) / self.std)
        logits: Tensor = getattr(output, "logits", output)
        return logits


def load(source: str) -> Published:
    hub, _, name = source.partition(":")
    return {"timm": _timm, "torchvision": _torchvision, "hf": _transformers}[hub](name)


def _timm(name: str) -> Published:
    with warnings.catch_warnings(action="ignore"):
        import timm

    name = name.removeprefix("timm/")
    published = timm.list_pretrained()
    if name not in published and not any(each.startswith(f"{name}.") for each in published):
        raise unknown("timm model", name, published)
    settings: Any = timm.get_pretrained_cfg(name)
    repository = settings.hf_hub_id
    try:
        # The timm that RobustBench pins can't import today's huggingface_hub, so it is handed the file.
        overlay = {"file": _hub_file(repository, "model.safetensors")} if repository else None
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        cure = _hub_cure(repository) if repository else _torch_cure(settings.url)
        raise InputError(f"Can't load timm:{name} ({one_line(error)[:120]}).\n{cure}") from None
    side = settings.input_size[1]
    resized = math.floor(side / settings.crop_pct)
    resize = (resized, resized) if settings.crop_mode == "squash" else resized
    return Published(model, settings.mean, settings.std, Preprocessing(resize, side, settings.interpolation))


def _torchvision(name: str) -> Published:
    """NAME or NAME.WEIGHTS, such as resnet50.IMAGENET1K_V1."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(models):
        raise unknown("torchvision model", architecture, models.list_models(models))
    versions = models.get_model_weights(architecture).__members__
    if (version or "DEFAULT") not in versions:
        raise unknown(f"weights of {architecture}", version, versions)
    weights = versions[version or "DEFAULT"]
    try:
        model = models.get_model(architecture, weights=weights)
    except Exception as error:
        raise InputError(
            f"Can't load torchvision:{name} ({one_line(error)[:120]}).\n{_torch_cure(weights.url)}"
        ) from None
    own = weights.transforms()
    return Published(
        model, own.mean, own.std, Preprocessing(own.resize_size[0], own.crop_size[0], own.interpolation.value)
    )


def _transformers(name: str) -> Published:
    try:
        import transformers
    except ImportError:
        raise InputError("hf: models need transformers: pip install 'defense-bench[hf]'.") from None
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    except Exception as error:
        raise InputError(f"Can't load hf:{name} ({one_line(error)[:120]}).\n{_hub_cure(name)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"hf:{name} is not a trained classifier: it has no weights for {missing[0]}.")
    # Its processor multiplies bytes by a factor, where our pixels are bytes over 255.
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    normalises = processor.get("do_normalize", True)
    mean, std = (processor["image_mean"], processor["image_std"]) if normalises else ([0.0], [1.0])
    if processor.get("do_flip_channel_order") or processor.get("rescale_offset") or processor.get("include_top"):
        raise InputError(f"hf:{name} does more to its input than resize and normalise. Wrap it in a FILE.py:function.")
    published = Published(model, [each / scale for each in mean], [each / scale for each in std], _resizing(processor))
    published.class_numbers = {label: number for number, label in model.config.id2label.items()}
    return published


def _resizing(processor: dict[str, Any]) -> Preprocessing:
    size, crop = processor["size"], processor.get("crop_size") if processor.get("do_center_crop") else None
    interpolation = PILLOW_FILTERS[int(processor.get("resample", 2))]
    window = crop and (crop["height"], crop["width"])
    if not (side := size.get("shortest_edge")):
        return Preprocessing((size["height"], size["width"]), window, interpolation)
    if window or not processor.get("crop_pct"):
        return Preprocessing(side, window or side, interpolation)
    # ConvNeXt's processor, which ResNets share, crops only below 384 pixels.
    if side >= 384:
        return Preprocessing((side, side), None, interpolation)
    return Preprocessing(int(side / processor["crop_pct"]), side, interpolation)


def _hub_file(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def _hub_cure(repository: str) -> str:
    return (
        f"Check the name. Without a network, run `hf download {repository}` elsewhere, and copy its cache to HF_HOME."
    )


def _torch_cure(url: str) -> str:
    return f"Save {url} in {Path(torch.hub.get_dir(), 'checkpoints')} by hand."
