import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from bench.data.in_memory import read
from bench.errors import InputError
from tests.bench.data.sample import IMAGES, LABELS, NCHW, assert_same

X = torch.tensor(NCHW)
Y = torch.tensor(LABELS)
PAIRS = TensorDataset(X, Y)


def one_buffer():
    """Batches whose images all arrive in the same tensor."""
    buffer = torch.empty_like(X[:8])
    return ((buffer.copy_(images), labels) for images, labels in DataLoader(PAIRS, 8))


FORMS = {
    "a pair": lambda: ((X, Y), None),
    "a mapping": lambda: ({"images": IMAGES, "labels": LABELS}, None),
    "lists of tensors": lambda: (list(X / 255), list(Y)),
    "nested lists": lambda: (IMAGES.tolist(), pd.Series(LABELS)),
    "Pillow's images": lambda: ([Image.fromarray(image) for image in IMAGES], LABELS),
    "a sparse tensor": lambda: ((X / 255).to_sparse(), Y),
    "a Dataset with its labels again": lambda: (PAIRS, Y),
    "a Dataset without labels": lambda: (TensorDataset(X), Y),
    "a Dataset with indices": lambda: (TensorDataset(X, torch.eye(12)[Y], torch.arange(24)), None),
    "Datasets joined": lambda: (Subset(PAIRS, range(5)) + Subset(PAIRS, range(5, 24)), None),
    "a DataLoader that shuffles and drops": lambda: (DataLoader(PAIRS, 7, shuffle=True, drop_last=True), None),
    "a DataLoader of single images": lambda: (DataLoader(PAIRS, None, shuffle=True), None),
    "a DataLoader of dicts": lambda: (DataLoader([{"pixel_values": x, "labels": y} for x, y in PAIRS], 5), None),
    "two batches": lambda: (list(DataLoader(PAIRS, 12)), None),
    "a generator that fills one buffer": lambda: (one_buffer(), None),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_images(form):
    images, labels = FORMS[form]()
    assert_same(read(images, labels, "images"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn])
def test_floats_of_any_type_keep_their_values(dtype):
    images = (X / 255).to(dtype)
    assert read(images, Y, "images").images().equal(images.float())


@pytest.mark.parametrize("size", [1, 3, 5])
def test_grey_batches_without_a_channel_axis(size):
    assert_same(read(DataLoader(TensorDataset(X[:, 0], Y), size), None, "images"), NCHW[:, :1])


def test_a_sampler_still_chooses_the_images():
    loader = DataLoader(PAIRS, 2, sampler=SubsetRandomSampler([3, 4, 5]), drop_last=True)
    assert sorted(read(loader, None, "images").labels.tolist()) == [3, 4, 5]


class Huge(Dataset):
    """Claims more images than any memory holds."""

    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        return PAIRS[index]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (X, None, "has no labels"),
        (PAIRS, Y.flip(0), "`labels` differs"),
        ([(X[0], 0), (X[1], 1), (X[2, :, 1:], 2)], None, r"image 2 is uint8 \(3, 31, 32\)"),
        ([X[0], X[1] / 255, X[2]], [0, 1, 2], "image 1 is float32"),
        ([{"photo": X[0], "label": 0}], None, "keys photo, label"),
        ([(X[0], "cat")], None, "labels have type"),
        (TensorDataset(X / 255 - 0.5, Y), None, "normalisation belongs inside"),
        (Subset(PAIRS, [0, 99]), None, "IndexError"),
        (Huge(), None, "the limit is"),
        ("data/test", None, "--data"),
        (np.array(3), Y, "no images"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(images, labels, message):
    with pytest.raises(InputError, match=message):
        read(images, labels, "images")
