"""SGD with a checkpoint after every epoch. Each epoch has its own seed, so a resumed run equals an unbroken one."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.errors import InputError, say
from bench.machine import devices
from bench.machine.files import lock_beside
from bench.models.training import checkpoint, recipes
from bench.models.training.checkpoint import Checkpoint, Header, Training
from bench.models.training.networks import ARCHITECTURES

if TYPE_CHECKING:  # training stays apart from the harness
    from bench.data.split import Split

CROP_PAD = 4
INVERSION_BATCH = 500


def train(
    training: Training, data: "Split", path: Path, device: torch.device, log: Callable[[str], None] = say
) -> None:
    classes = int(data.labels.max()) + 1
    data.require_labels_below(classes, "training")
    if classes < 2:
        raise InputError("Training needs images of at least two classes.")
    header = Header.model_validate(
        {"training": training, "shape": data.pixels.shape[1:], "classes": classes, "data": data.fingerprint}
    )
    with lock_beside(path), devices.seeded(training.seed):
        saved = _resume(path, header)
        if saved and saved.header.epochs_done == training.epochs:
            return
        if training.recipe == "robust-features":
            data = _robust_data(header, data, path, device, log)
        model = ARCHITECTURES[training.arch](header.shape, classes).to(device)
        optimizer = torch.optim.SGD(
            model.parameters(), training.lr, training.momentum, weight_decay=training.weight_decay
        )
        if saved:
            model.load_state_dict(saved.part("model"))
            for name, buffer in saved.part("momentum").items():
                optimizer.state[model.get_parameter(name)]["momentum_buffer"] = buffer.to(device)
        for epoch in range(saved.header.epochs_done if saved else 0, training.epochs):
            started = time.monotonic()
            with devices.seeded(training.seed * 1_000_003 + epoch + 1):
                loss = _epoch(model, optimizer, training, data, epoch, device)
            tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
            for name, parameter in model.named_parameters():
                if (buffer := optimizer.state[parameter].get("momentum_buffer")) is not None:
                    tensors[f"momentum.{name}"] = buffer
            Checkpoint(header.model_copy(update={"epochs_done": epoch + 1}), tensors).save(path)
            minutes = (time.monotonic() - started) * (training.epochs - epoch - 1) / 60
            log(f"{path.stem}: epoch {epoch + 1}/{training.epochs}, loss {loss:.3f}, {minutes:.1f} min remaining")


def _resume(path: Path, header: Header) -> Checkpoint | None:
    saved = checkpoint.read(path) if path.exists() else None
    if saved:
        old, new = (dict(each.training) | {"data": each.data} for each in (saved.header, header))
        if changed := [name for name in new if old[name] != new[name]]:
            raise InputError(
                f"{path} was trained with another {', '.join(changed)}. Choose another --out, or delete it."
            )
    return saved


def _epoch(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    training: Training,
    data: "Split",
    epoch: int,
    device: torch.device,
) -> float:
    drops = (epoch >= training.epochs / 2) + (epoch >= 3 * training.epochs / 4)
    optimizer.param_groups[0]["lr"] = training.lr * 0.1**drops
    total = torch.zeros((), device=device)
    # Even batches: BatchNorm can't train on a last batch of one.
    batches = torch.randperm(len(data)).tensor_split(max(1, round(len(data) / training.batch_size)))
    for rows in batches:
        images = _augment(data.images(rows)) if training.augment else data.images(rows)
        loss = recipes.LOSSES[training.recipe](model, images.to(device), data.labels[rows].to(device), training)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        total += loss.detach()
    if not total.isfinite():
        raise InputError(f"Training diverged in epoch {epoch + 1}. Lower --lr.")
    return float(total) / len(batches)


def _augment(images: Tensor) -> Tensor:
    """A random crop and flip for each image."""
    height, width = images.shape[2:]
    padded = F.pad(images, [CROP_PAD] * 4)
    corners = torch.randint(2 * CROP_PAD + 1, (len(images), 2)).tolist()
    crops = torch.stack(
        [image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)]
    )
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(-1), crops)


def _robust_data(
    header: Header, data: "Split", path: Path, device: torch.device, log: Callable[[str], None]
) -> "Split":
    """The backbone and each batch of images are kept in a folder beside the checkpoint, so that this resumes too."""
    training = header.training
    folder = path.with_suffix(".parts")
    backbone = folder / "backbone.safetensors"
    train(training.model_copy(update={"recipe": "pgd", "norm": "L2", "eps": 0.25}), data, backbone, device, log)
    with devices.seeded(training.seed):
        features = checkpoint.load_model(backbone)[:-1].to(device).requires_grad_(False)
    parts = []
    for start in range(0, len(data), INVERSION_BATCH):
        file = folder / f"images-{start}.safetensors"
        if not _resume(file, header):
            with devices.seeded(training.seed * 1_000_003 + start):
                images = data.images(slice(start, start + INVERSION_BATCH)).to(device)
                Checkpoint(header, {"images": recipes.robustify(features, images, training.inversion_steps)}).save(file)
            log(f"{path.stem}: {start + len(images):,} of {len(data):,} robust images")
        parts.append(checkpoint.read(file).tensors["images"])
    return data.with_pixels(torch.cat(parts))
