"""SGD with a checkpoint after every epoch. Each epoch has its own seed, so a resumed run equals an unbroken one."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.errors import InputError, say
from bench.machine import devices
from bench.machine.files import lock_beside
from bench.models.training import checkpoint, recipes
from bench.models.training.checkpoint import Checkpoint, CheckpointHeader, Training
from bench.models.training.networks import ARCHITECTURES

if TYPE_CHECKING:  # training stays apart from the harness
    from bench.data.split import Split

# How far apart the seeds of two training runs' epochs and batches lie.
SEED_STRIDE = 1_000_003

Log = Callable[[str], None]


def train(training: Training, data: "Split", path: Path, device: torch.device, log: Log = say) -> None:
    """Trains a network into the checkpoint at `path`, going on from any epochs that the file already has.

    Args:
        training: The recipe and its settings. A checkpoint with other settings or images is refused.
        data: The training images.
        path: The checkpoint, which is written after every epoch.
        device: Where to train.
        log: A function that is given a line of progress after every epoch.
    """
    header = _header_for(training, data)
    # The lock keeps two processes from training into one file.
    with lock_beside(path), devices.seeded(training.seed):
        saved = _read_if_same_run(path, header)
        epochs_done = saved.header.epochs_done if saved else 0
        if epochs_done == training.epochs:
            return
        # This recipe (Ilyas et al. 2019) is ordinary training, on images remade from a robust model's features.
        if training.recipe == "robust-features":
            data = _robust_data(header, data, path, device, log)
        model = ARCHITECTURES[training.arch](header.shape, header.classes).to(device)
        optimizer = torch.optim.SGD(
            model.parameters(), training.lr, training.momentum, weight_decay=training.weight_decay
        )
        if saved:
            _restore(model, optimizer, saved, device)
        for epoch in range(epochs_done, training.epochs):
            started = time.monotonic()
            epochs_done = epoch + 1
            # Each epoch has its own seed, so that a resumed run equals an unbroken one.
            with devices.seeded(training.seed * SEED_STRIDE + epochs_done):
                loss = _train_one_epoch(model, optimizer, training, data, epoch, device)
            Checkpoint(header.model_copy(update={"epochs_done": epochs_done}), _tensors_of(model, optimizer)).save(path)
            minutes = (time.monotonic() - started) * (training.epochs - epochs_done) / 60
            log(f"{path.stem}: epoch {epochs_done}/{training.epochs}, loss {loss:.3f}, {minutes:.1f} min remaining")


def _header_for(training: Training, data: "Split") -> CheckpointHeader:
    """The settings and data that a new training run's checkpoint records, so that it can be rebuilt and resumed.

    Images of fewer than two classes are refused.
    """
    classes = int(data.labels.max()) + 1
    # No label can be too high here, so this refuses only negative ones.
    data.require_labels_below(classes, "training")
    if classes < 2:
        raise InputError("Training needs images of at least two classes.")
    return CheckpointHeader.model_validate(
        {"training": training, "shape": data.pixels.shape[1:], "classes": classes, "data": data.fingerprint}
    )


def _read_if_same_run(path: Path, header: CheckpointHeader) -> Checkpoint | None:
    """The checkpoint to resume from, or None. It raises if that has other settings or data than `header`."""
    if not path.exists():
        return None
    saved = checkpoint.read(path)
    changed = [name for name, value in header.training if getattr(saved.header.training, name) != value]
    if saved.header.data != header.data:
        changed.append("data")
    if changed:
        raise InputError(f"{path} was trained with another {', '.join(changed)}. Choose another --out, or delete it.")
    return saved


def _tensors_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """All the tensors that a checkpoint needs for training to resume: the model's state and SGD's momentum."""
    tensors = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        momentum = optimizer.state[parameter].get("momentum_buffer")
        if momentum is not None:
            tensors[f"momentum.{name}"] = momentum
    return tensors


def _restore(model: nn.Module, optimizer: Optimizer, saved: Checkpoint, device: torch.device) -> None:
    """Loads a checkpoint's weights into `model`, and its momentum into `optimizer`, so that training resumes."""
    model.load_state_dict(saved.part("model"))
    for name, momentum in saved.part("momentum").items():
        optimizer.state[model.get_parameter(name)]["momentum_buffer"] = momentum.to(device)


def _train_one_epoch(
    model: nn.Module, optimizer: Optimizer, training: Training, data: "Split", epoch: int, device: torch.device
) -> float:
    """Makes one shuffled pass of SGD over `data` with the recipe's loss, and returns the mean loss.

    The learning rate drops tenfold after half of the epochs, and again after three quarters.
    """
    drops = sum(epoch >= share * training.epochs for share in (1 / 2, 3 / 4))
    optimizer.param_groups[0]["lr"] = training.lr * 0.1**drops
    recipe_loss = recipes.LOSSES[training.recipe]
    # The batches are of about equal size, as BatchNorm can't train on a last batch of one.
    batch_count = max(1, round(len(data) / training.batch_size))
    total = torch.zeros((), device=device)
    for rows in torch.randperm(len(data)).tensor_split(batch_count):
        images = data.images(rows)
        if training.augment:
            images = _crop_and_flip(images)
        loss = recipe_loss(model, images.to(device), data.labels[rows].to(device), training)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        total += loss.detach()
    if not total.isfinite():
        raise InputError(f"Training diverged in epoch {epoch + 1}. Lower --lr.")
    return float(total) / batch_count


def _crop_and_flip(images: Tensor, padding: int = 4) -> Tensor:
    """The usual CIFAR augmentation: each image is padded with zeros, cropped at random, and mirrored half the time."""
    height, width = images.shape[2:]
    padded = F.pad(images, [padding] * 4)
    corners = torch.randint(2 * padding + 1, (len(images), 2)).tolist()
    crops = torch.stack(
        [image[:, top : top + height, left : left + width] for image, (top, left) in zip(padded, corners, strict=True)]
    )
    is_flipped = torch.rand(len(images), 1, 1, 1) < 0.5
    return torch.where(is_flipped, crops.flip(-1), crops)


def _robust_data(
    header: CheckpointHeader, data: "Split", path: Path, device: torch.device, log: Log, batch_size: int = 500
) -> "Split":
    """The robust data set of Ilyas et al. 2019: `data`, remade with only the features that an L2-robust model sees.

    That model is trained first. It and each batch of images are kept in a folder beside the checkpoint at `path`, so
    that this resumes too.
    """
    training = header.training
    folder = path.with_suffix(".parts")
    backbone_path = folder / "backbone.safetensors"
    adversarial_training = training.model_copy(update={"recipe": "pgd", "norm": "L2", "eps": 0.25})
    train(adversarial_training, data, backbone_path, device, log)
    # Building the network draws random weights. The seeded block keeps that from moving the caller's generators.
    with devices.seeded(training.seed):
        without_head = checkpoint.load_model(backbone_path)[:-1]
    features = without_head.to(device).requires_grad_(False)
    batches = []
    for start in range(0, len(data), batch_size):
        file = folder / f"images-{start}.safetensors"
        if _read_if_same_run(file, header) is None:
            # Each batch starts from noise of its own seed, so that a resumed run equals an unbroken one.
            with devices.seeded(training.seed * SEED_STRIDE + start):
                images = data.images(slice(start, start + batch_size)).to(device)
                robust_images = recipes.robustify(features, images, training.inversion_steps)
            Checkpoint(header, {"images": robust_images}).save(file)
            log(f"{path.stem}: {start + len(images):,} of {len(data):,} robust images")
        batches.append(checkpoint.read(file).tensors["images"])
    return data.with_pixels(torch.cat(batches))
