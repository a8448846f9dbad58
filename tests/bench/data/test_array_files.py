import io
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bench.data import sources
from bench.data.folders import read_split
from bench.errors import InputError
from tests import fresh_process
from tests.bench.data.sample import IMAGES, LABELS, NCHW, assert_same, from_npz
from tests.helpers import cli


@pytest.mark.parametrize("images", [IMAGES, NCHW, IMAGES / 255, np.float32(NCHW / 255), IMAGES.astype(">i4")])
@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], np.eye(12)[LABELS], LABELS.astype(float)])
def test_array_forms_give_the_same_split(images, labels):
    assert_same(from_npz(images, labels))


@pytest.mark.parametrize("images", [IMAGES[..., 0], IMAGES[..., :1], NCHW[:, :1]])
def test_grey_images(images):
    assert_same(from_npz(images), NCHW[:, :1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES / 127.5 - 1}, "from -1 to 1.*normalisation belongs inside the model"),
        ({"images": IMAGES * 1.0}, "from 0 to 255.*divide by 255"),
        ({"images": np.where(IMAGES == 0, np.nan, 0.5)}, "NaN"),
        ({"images": IMAGES.astype(object)}, "object array"),
        ({"images": IMAGES[:, :3]}, "could be NCHW or NHWC"),
        ({"images": IMAGES.reshape(24, -1)}, "are not NCHW"),
        ({"images": IMAGES[:0]}, "no images"),
        ({"labels": LABELS[1:]}, "24 images but 23 labels"),
        ({"labels": LABELS + 0.5}, "whole number"),
        ({"labels": np.full((24, 2), 0.5)}, "not one-hot"),
        ({"labels": LABELS.astype(str)}, "numeric"),
    ],
)
def test_bad_arrays_are_refused_with_what_was_seen(arrays, message):
    with pytest.raises(InputError, match=message):
        from_npz(**arrays)


def npy_header(shape):
    """The start of an .npy file that claims to hold float32 values of this shape."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def test_an_npz_that_declares_more_than_memory_is_refused():
    with zipfile.ZipFile("test.npz", "w") as archive:
        for name in ("images", "labels"):
            archive.writestr(f"{name}.npy", npy_header((10**11, 3, 32, 32)))
    with pytest.raises(InputError, match="the limit is this machine's memory"):
        read_split(Path.cwd(), "test", "cifar10")


def test_an_npz_that_is_cut_short_is_refused():
    np.savez("test.npz", images=IMAGES, labels=LABELS)
    Path("test.npz").write_bytes(Path("test.npz").read_bytes()[:100])
    with pytest.raises(InputError, match="not a whole"):
        read_split(Path.cwd(), "test", "cifar10")


@pytest.mark.parametrize(
    ("file", "images_key", "labels_key"), [("test.npz", "x_test", "y_test"), ("Val.npz", "X", "y")]
)
def test_arrays_under_other_usual_names(file, images_key, labels_key):
    np.savez(file, **{images_key: IMAGES, labels_key: LABELS}, x_train=IMAGES[:2], y_train=LABELS[:2])
    assert_same(sources.load("cifar10", ".", "test", Path()))


def test_one_npz_may_hold_both_splits():
    np.savez("mnist.npz", x_test=IMAGES, y_test=LABELS, x_train=IMAGES[:2], y_train=LABELS[:2])
    assert_same(sources.load("cifar10", "mnist.npz", "test", Path()))
    assert len(sources.load("cifar10", ".", "train", Path())) == 2


def test_rounding_past_the_pixel_range_is_accepted():
    images = IMAGES / 255
    images[IMAGES == 255] = 1.0000001
    images[IMAGES == 0] = -1e-7
    assert_same(from_npz(images))


def cli_under_a_cap(size, *arguments):
    resource.setrlimit(resource.RLIMIT_DATA, (size, size))
    return cli(*arguments)


def test_an_npz_too_large_for_a_cap_on_the_process_is_refused_at_once(toy):
    with zipfile.ZipFile("toy/test.npz", "w") as archive:
        archive.writestr("images.npy", npy_header((10**6, 1, 32, 32)))
        with archive.open("labels.npy", "w") as labels:
            np.save(labels, np.zeros(10**6, np.uint8))
    result = fresh_process.call(cli_under_a_cap, 3 * 2**30, "run", *toy)
    assert result.status == 2
    assert "the limit is the cap on this process, 3.0 GiB" in result.err
