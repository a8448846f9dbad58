"""How a photograph becomes a model's input."""

from collections.abc import Callable
from typing import NamedTuple

from PIL import Image


class Preprocessing(NamedTuple):
    resize: int | tuple[int, int] | None
    """The shorter side, or the height and width."""
    crop: int | tuple[int, int] | None
    interpolation: str = "bilinear"

    def transform(self) -> Callable[[Image.Image], Image.Image]:
        from torchvision import transforms

        steps = []
        if self.resize:
            steps.append(transforms.Resize(self.resize, transforms.InterpolationMode(self.interpolation)))
        if self.crop:
            steps.append(transforms.CenterCrop(self.crop))
        composed: Callable[[Image.Image], Image.Image] = transforms.Compose(steps)
        return composed


# RobustBench's names.
NAMED = {
    "Res256Crop224": Preprocessing(256, 224),
    "BicubicRes256Crop224": Preprocessing(256, 224, "bicubic"),
    "Res224": Preprocessing((224, 224), None),
    "Crop288": Preprocessing(None, 288),
}
USUAL = "Res256Crop224"
