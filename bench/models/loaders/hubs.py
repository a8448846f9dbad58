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
from bench.errors import InputError, unknown_name_error
from bench.models.loaders.processors import Processor

# The values of transformers' `model_type` that zero-shot: takes.
IMAGE_TEXT_FAMILIES = ("clip", "siglip")


class Published(nn.Module):
    """A published model with its normalisation inside, so that it takes pixels in [0, 1].

    Args:
        model: Takes normalised images.
        mean: What is subtracted from each channel.
        std: What each channel is then divided by.
        stated: The resizing that the model's settings state. It is hashed, even if `preprocessing` is corrected later.
    """

    version: ClassVar = 1
    unhashed = ("_preprocessing",)
    """The resizing in use belongs to the data's identity. Correcting it leaves results on other images valid."""

    def __init__(
        self, model: nn.Module, mean: Sequence[float], std: Sequence[float], stated: Preprocessing | None
    ) -> None:
        """Puts a published `model`'s normalisation inside it, so that attacks work on pixels in [0, 1].

        `stated` is the resizing that the model's settings state for image files.
        """
        super().__init__()
        self.model = model
        self._preprocessing = stated
        # The loader fills this in if the model names its classes, so that folders of images get its labels.
        self.class_numbers: dict[str, int] = {}
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1))
        self.std = nn.Buffer(torch.tensor(std).view(-1, 1, 1))
        # The model's hash reads this entry, which bypasses the property of the same name. So correcting the resizing
        # later leaves the hash, and the cached results, as they are.
        vars(self)["preprocessing"] = stated

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How image files are to be resized and cropped for this model. None leaves them as they are."""
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, corrected: Preprocessing | None) -> None:
        """Replaces the stated resizing of image files with the one that the model's own processor really does.

        The model's hash keeps the stated one, so its cached results stay valid.
        """
        self._preprocessing = corrected

    def forward(self, images: Tensor) -> Tensor:
        """The published model's logits as a plain tensor, for `images` in [0, 1], the range that attacks work in."""
        output = self.model((images - self.mean) / self.std)
        logits: Tensor = getattr(output, "logits", output)
        return logits


class _Bgr(nn.Module):
    """A model that was trained on BGR images, made to take RGB."""

    def __init__(self, model: nn.Module) -> None:
        """Wraps a `model` that was trained on BGR images, so that it can be given RGB as every other is."""
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        """Reverses the channels of RGB `images` for a model that takes BGR."""
        return self.model(images.flip(1))


def load(source: str) -> Published:
    """The published model that `source` names, such as "timm:resnet18". Its library downloads it if need be."""
    hub, _, name = source.partition(":")
    loaders = {"timm": _load_timm, "torchvision": _load_torchvision, "hf": _load_transformers}
    return loaders[hub](name)


def _load_timm(name: str) -> Published:
    """A pretrained classifier of timm's, named as ARCHITECTURE or ARCHITECTURE.TAG, with its own preprocessing."""
    with warnings.catch_warnings(action="ignore"):
        import timm

    name = name.removeprefix("timm/")
    known = timm.list_pretrained()
    if name not in known and not any(tagged.startswith(f"{name}.") for tagged in known):
        raise unknown_name_error("timm model", name, known)
    settings: Any = timm.get_pretrained_cfg(name)
    # Models with no classes give features. So do those with a file name of their own, which are the image encoders of
    # larger ones, such as CLIP.
    if not settings.num_classes or settings.hf_hub_filename:
        raise InputError(f"timm:{name} is not a trained classifier: it gives features. Take one fine-tuned on classes.")
    repository = settings.hf_hub_id
    try:
        # The version of timm that RobustBench pins can't import today's huggingface_hub, so we fetch the file for it.
        # `custom_load` would read it in the format of the authors' original file, which the hub's isn't in.
        overlay = {"file": _hub_file(repository, "model.safetensors"), "custom_load": False} if repository else None
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        advice = hub_download_advice(repository) if repository else _torch_download_advice(settings.url)
        raise InputError(f"Can't load timm:{name} ({one_line(error)[:120]}).\n{advice}") from None
    return Published(model, settings.mean, settings.std, _timm_preprocessing(settings))


def _timm_preprocessing(settings: Any) -> Preprocessing:
    """The resizing and centre crop with which timm evaluates a model that has these pretrained `settings`."""
    _, side, _ = settings.input_size
    side_before_crop = math.floor(side / settings.crop_pct)
    resize = (side_before_crop, side_before_crop) if settings.crop_mode == "squash" else side_before_crop
    return Preprocessing(resize, side, settings.interpolation)


def _load_torchvision(name: str) -> Published:
    """A classifier of torchvision's, named as NAME or NAME.WEIGHTS, such as resnet50.IMAGENET1K_V1."""
    from torchvision import models

    architecture, _, version = name.partition(".")
    if architecture not in models.list_models(models):
        raise unknown_name_error("torchvision model", architecture, models.list_models(models))
    versions = models.get_model_weights(architecture).__members__
    weights = versions.get(version or "DEFAULT")
    if weights is None:
        raise unknown_name_error(f"weights of {architecture}", version, versions)
    try:
        model = models.get_model(architecture, weights=weights)
    except Exception as error:
        advice = _torch_download_advice(weights.url)
        raise InputError(f"Can't load torchvision:{name} ({one_line(error)[:120]}).\n{advice}") from None
    transform = weights.transforms()
    preprocessing = Preprocessing(transform.resize_size[0], transform.crop_size[0], transform.interpolation.value)
    return Published(model, transform.mean, transform.std, preprocessing)


def import_transformers() -> Any:
    """The transformers package, which is optional. Without it, the user is told what to install."""
    try:
        import transformers
    except ImportError:
        raise InputError("hf: and zero-shot: models need transformers: pip install 'defense-bench[hf]'.") from None
    return transformers


def _load_transformers(name: str) -> Published:
    """An image classifier from the Hugging Face hub, named as ORG/NAME. One without a trained head is refused."""
    transformers = import_transformers()
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Can't load hf:{name} ({one_line(error)[:120]}).\n{hub_download_advice(name)}") from None
    if report["missing_keys"]:
        message = f"hf:{name} is not a trained classifier: it has no weights for {min(report['missing_keys'])}."
        if model.config.model_type in IMAGE_TEXT_FAMILIES:
            message += f" To classify by prompts, use zero-shot:{name}."
        raise InputError(message)
    channels = getattr(model.config, "num_channels", 3)
    published = with_processor(model, Processor(f"hf:{name}", processor, channels))
    published.class_numbers = {label: number for number, label in model.config.id2label.items()}
    return published


def with_processor(model: nn.Module, processor: Processor) -> Published:
    """Makes a transformers `model` take pixels in [0, 1], by putting its image processor's normalisation inside it.

    The processor's resizing becomes the result's `preprocessing`, which is applied as image files are read.
    """
    mean, std, is_bgr = processor.normalisation
    # The resizing that the settings state goes into the model's hash. The one that is found by trial is applied.
    published = Published(_Bgr(model) if is_bgr else model, mean, std, processor.stated_resizing)
    published.preprocessing = processor.resizing()
    return published


def _hub_file(repository: str, name: str) -> str:
    """The local path of a file from the Hugging Face hub, which is downloaded unless it is cached."""
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def hub_download_advice(repository: str) -> str:
    """What to tell a user whose model couldn't be fetched from the Hugging Face hub."""
    return (
        f"Check the name. Without a network, run `hf download {repository}` elsewhere, and copy its cache to HF_HOME."
    )


def _torch_download_advice(url: str) -> str:
    """What to tell a user whose weights PyTorch couldn't fetch from `url` into its cache."""
    return f"Save {url} in {Path(torch.hub.get_dir(), 'checkpoints')} by hand."
