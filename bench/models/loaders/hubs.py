"""Published classifiers by name: timm:NAME, torchvision:NAME and hf:ORG/NAME."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from attacks.faults import one_line
from bench.data.preprocessing import Preprocessing
from bench.errors import InputError, unknown
from bench.models.loaders.processors import Processor

IMAGE_TEXT_FAMILIES = ("clip", "siglip")


class Published(nn.Module):
    """With its normalisation inside."""

    version: ClassVar = 1
    unhashed = ("_preprocessing",)
    """The resizing in use belongs to the data's identity. Correcting it leaves results on other images valid."""

    def __init__(
        self, model: nn.Module, mean: Sequence[float], std: Sequence[float], own: Preprocessing | None
    ) -> None:
        super().__init__()
        self.model = model
        self._preprocessing = own
        self.class_numbers = dict[str, int]()
        self.mean, self.std = (nn.Buffer(torch.tensor(values).view(-1, 1, 1)) for values in (mean, std))
        vars(self)["preprocessing"] = own  # stored results hash it under this name

    @property
    def preprocessing(self) -> Preprocessing | None:
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, corrected: Preprocessing | None) -> None:
        self._preprocessing = corrected

    def forward(self, images: Tensor) -> Tensor:
        output = self.model((images - self.mean) / self.std)
        logits: Tensor = getattr(output, "logits", output)
        return logits


class _Bgr(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        return self.model(images.flip(1))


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
    # Those with a file of their own are the image encoders of larger models, such as CLIP.
    if not settings.num_classes or settings.hf_hub_filename:
        raise InputError(f"timm:{name} is not a trained classifier: it gives features. Take one fine-tuned on classes.")
    try:
        # The timm that RobustBench pins can't import today's huggingface_hub, so it is handed the file.
        # `custom_load` is for the authors' original file, and not for the hub's.
        overlay = {"file": _hub_file(repository, "model.safetensors"), "custom_load": False} if repository else None
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        cure = hub_cure(repository) if repository else _torch_cure(settings.url)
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


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError("hf: and zero-shot: models need transformers: pip install 'defense-bench[hf]'.") from None
    return transformers


def _transformers(name: str) -> Published:
    transformers = import_transformers()
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Can't load hf:{name} ({one_line(error)[:120]}).\n{hub_cure(name)}") from None
    if missing := sorted(report["missing_keys"]):
        cure = f" To classify by prompts, use zero-shot:{name}." * (model.config.model_type in IMAGE_TEXT_FAMILIES)
        raise InputError(f"hf:{name} is not a trained classifier: it has no weights for {missing[0]}.{cure}")
    published = with_processor(model, Processor(f"hf:{name}", processor, getattr(model.config, "num_channels", 3)))
    published.class_numbers = {label: number for number, label in model.config.id2label.items()}
    return published


def with_processor(model: nn.Module, processor: Processor) -> Published:
    mean, std, bgr = processor.normalisation
    published = Published(_Bgr(model) if bgr else model, mean, std, processor.stated_resizing)
    published.preprocessing = processor.resizing()
    return published


def _hub_file(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def hub_cure(repository: str) -> str:
    return (
        f"Check the name. Without a network, run `hf download {repository}` elsewhere, and copy its cache to HF_HOME."
    )


def _torch_cure(url: str) -> str:
    return f"Save {url} in {Path(torch.hub.get_dir(), 'checkpoints')} by hand."
