"""An image-text model as a classifier: zero-shot:ORG/NAME."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.config import prompts
from bench.config.experiment import ModelSpec
from bench.data import class_names
from bench.data.image_files import FileSplit, size_and_mode
from bench.data.preprocessing import Preprocessing
from bench.data.split import Split
from bench.errors import InputError, say
from bench.models.loaders.hubs import Published, with_processor
from bench.models.loaders.processors import Processor
from bench.models.loaders.text_tower import TextTower, load_pretrained


class _ImageTower(nn.Module):
    version: ClassVar = 1

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, pixels: Tensor) -> Tensor:
        embedding: Tensor = self.projection(self.tower(pixels).pooler_output)
        return embedding


class _Resize(nn.Module):
    """As the model's processor does, but without rounding to bytes, which would cut the gradient."""

    version: ClassVar = 1

    def __init__(self, stated: Preprocessing, side: int) -> None:
        super().__init__()
        self.stated = stated
        self.side = side

    def forward(self, images: Tensor) -> Tensor:
        from torchvision.transforms import InterpolationMode, functional

        if images.shape[2:] != (self.side, self.side):
            images = functional.resize(images, self.stated.resize, InterpolationMode(self.stated.interpolation))
            images = functional.center_crop(images, self.side).clamp(0, 1)
        return images.expand(-1, 3, -1, -1)


class _TextHead(nn.Linear):
    """It goes by what it was made from, as another machine would round its weights differently."""

    unhashed = ("_parameters",)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        pass


class ZeroShot(nn.Module):
    """It has no head until `name_classes`."""

    version: ClassVar = 1
    unhashed = ("text", "preprocessing", "class_numbers")

    def __init__(self, name: str) -> None:
        super().__init__()
        model = load_pretrained(name)
        processor = Processor(f"zero-shot:{name}", load_pretrained(name, "AutoImageProcessor"))
        if processor.stated_resizing is None or processor.stated_resizing.interpolation not in ("bilinear", "bicubic"):
            raise InputError(f"{name} resizes images in a way that has no gradient. Wrap it in a FILE.py:function.")
        normalised: Published = with_processor(_ImageTower(model), processor)
        self.encoder = nn.Sequential(
            _Resize(processor.stated_resizing, model.config.vision_config.image_size), normalised
        )
        self.preprocessing = normalised.preprocessing
        self.text = TextTower.of(name)
        self.scale = float(model.logit_scale.double().exp().float())
        self.bias = float(getattr(model, "logit_bias", 0))
        self.text_weights = self.text.weights
        self.class_numbers = dict[str, int]()
        self.prompts: tuple[str, ...] = ()
        self.names: tuple[str, ...] = ()

    def name_classes(self, spec: ModelSpec, test: Split) -> None:
        own_names, self.class_numbers = _names_in(spec, test)
        self.prompts = spec.prompts
        self.names = spec.classes or own_names
        if not self.names:
            raise InputError(
                f"{spec.label} needs the names of the classes, and {spec.dataset} has only numbers.\n"
                "Give --classes FILE, with a name a line, or --dataset cifar10, cifar100 or imagenet if it is one."
            )
        prompts.require_distinct(self.names)
        if spec.classes:
            self.class_numbers = {name: number for number, name in enumerate(spec.classes)}
        say(f"{spec.label}: {len(self.names):,} classes, as in {self.prompts[0].replace('{}', self.names[0])!r}.")
        embedded = self.text.embed([prompt.replace("{}", name) for name in self.names for prompt in self.prompts])
        weight = self.scale * F.normalize(embedded.unflatten(0, (len(self.names), -1)).mean(1))
        self.head = _TextHead(weight.shape[1], len(weight), device="meta")
        self.head.weight = nn.Parameter(weight)
        self.head.bias = nn.Parameter(torch.full((len(weight),), self.bias))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(F.normalize(self.encoder(images)))
        return logits


def on_own_pixels(test: Split) -> Split:
    """Image files of one size are resized inside the model, as arrays are."""
    if not isinstance(test, FileSplit):
        return test
    sizes = (size_and_mode(test.files.folder / path)[0] for path in test.files.paths)
    first = next(sizes)
    return FileSplit(replace(test.files, preprocessing=None)) if all(size == first for size in sizes) else test


def _names_in(spec: ModelSpec, test: Split) -> tuple[tuple[str, ...], dict[str, int]]:
    """The names that the data gives, if it names every class, and the class of each folder."""
    is_imagenet = bool(test.folders) and test.folders.keys() <= class_names.wnids().keys()
    folders = class_names.wnids() if is_imagenet else dict(test.folders)
    dataset = spec.dataset if all(name.isdecimal() for name in folders) else ""
    named = class_names.of(dataset, folders, class_names.CLASSES.get(dataset, 0))
    return tuple(named.values()) if list(named) == list(range(len(named))) else (), folders
