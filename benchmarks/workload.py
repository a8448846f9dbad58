"""A model and images to measure on, with no download: scikit-learn's digits, enlarged to CIFAR's size."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from bench.config.suite import Flags
from bench.data.sources import digits
from bench.data.split import Split
from bench.machine import devices
from bench.models.loaders.zoo import ZooModel
from bench.models.training import networks, recipes
from bench.models.training.checkpoint import Training

# The Linf radius that the model is trained for and attacked at.
EPS = 0.15
# A file for `--models`, which loads the weights that lie beside it.
MODEL_FILE = """\
from pathlib import Path

from benchmarks.workload import load_network

model = load_network(Path(__file__).with_suffix(".safetensors"))
"""


def write(folder: Path, architecture: str, device: torch.device, batches: int) -> Flags:
    """Makes a model and data for benchmarks with no download: trains on digits, and writes both to `folder`.

    Returns the options of the `run` command that name them.

    Args:
        folder: Where the files go.
        architecture: "small" or "wrn-28-10".
        device: Where the model is trained, and later attacked.
        batches: How many batches the model is trained on.
    """
    # In float32, each CPU's rounding leads to another model, on which the attacks have other counts than those in
    # baseline.json. In float64 the differences stay too small to matter. WRN-28-10 is too large for that, and that file
    # holds no counts for it.
    dtype = torch.float64 if architecture == "small" else torch.float32
    with devices.seeded(0), devices.arithmetic(tf32=True):  # repeatable, with TF32 for speed on a GPU
        torch.set_default_dtype(dtype)  # `arithmetic` restores the old default at its end
        network = untrained_network(architecture).to(device)
        _train_adversarially(network, batches)
    save_file(network.float().cpu().state_dict(), folder / f"{architecture}.safetensors")
    # `--models` takes a Python file, so we write one that loads those weights.
    model_file = folder / f"{architecture}.py"
    model_file.write_text(MODEL_FILE)
    data_folder = folder / "digits"
    _write_digits(data_folder)
    return {"models": f"{model_file}:model", "data": str(data_folder), "eps": EPS, "device": str(device)}


def untrained_network(architecture: str) -> nn.Module:
    """The network that benchmarks train and attack, for ten classes of 32x32 images, with random weights.

    It has three convolutions if `architecture` is "small", and is WRN-28-10 otherwise.
    """
    if architecture == "small":
        return networks.small((3, 32, 32), 10)
    # RobustBench's WRN-28-10. No weights are loaded, so it needs no folder to keep them in.
    return ZooModel.find("Carmon2019Unlabeled", "cifar10", "Linf", Path()).architecture()


def load_network(weights_file: Path) -> nn.Module:
    """Loads the network that was trained for the benchmarks. The name of `weights_file` says its architecture.

    The small Python file that is generated for `--models` calls this.
    """
    network = untrained_network(weights_file.stem)
    network.load_state_dict(load_file(weights_file))
    return network


def enlarged_digits(split_name: str) -> Split:
    """scikit-learn's "train" or "test" digits as 32x32 RGB images: a stand-in for CIFAR-10 that needs no download."""
    original = digits(split_name)
    images = F.interpolate(original.images(), size=32, mode="bilinear").expand(-1, 3, -1, -1)
    pixels = (255 * images).round().byte().contiguous()
    return Split(pixels, original.labels)


def _write_digits(folder: Path) -> None:
    """Writes the 32x32 digits to `folder` as train.npz and test.npz, so that a benchmark can pass it as `--data`."""
    folder.mkdir(parents=True, exist_ok=True)
    for split_name in ("train", "test"):
        split = enlarged_digits(split_name)
        np.savez(folder / f"{split_name}.npz", images=split.pixels.numpy(), labels=split.labels.numpy())


def _train_adversarially(network: nn.Module, batches: int, batch_size: int = 32, learning_rate: float = 2e-3) -> None:
    """Trains `network` briefly on PGD examples of the enlarged digits (Madry et al., ICLR 2018).

    With random weights every image would be broken at once, and would cost the attacks nothing.
    """
    data = enlarged_digits("train")
    weight = next(network.parameters())  # the batches take its device and dtype
    optimizer = torch.optim.Adam(network.parameters(), learning_rate)
    network.train()
    for batch_index in range(batches):
        # eps grows over the first third, and the learning rate fades over the second half.
        eps = EPS * min(1, 3 * (batch_index + 1) / batches)
        optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - batch_index / batches))
        indices = torch.randperm(len(data))[:batch_size]
        images = data.pixels[indices].to(weight) / 255
        labels = data.labels[indices].to(weight.device)
        optimizer.zero_grad()
        adversarial_loss = recipes.pgd(network, images, labels, Training(recipe="pgd", eps=eps, steps=3))
        adversarial_loss.backward()
        optimizer.step()
