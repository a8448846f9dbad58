"""Reads what PyTorch users hold: tensors, arrays, lists of images, a Dataset or a DataLoader."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from attacks.faults import one_line
from bench.data import viewing
from bench.data.array_files import IMAGE_WORDS, LABEL_WORDS
from bench.data.split import Split, make_split, require_memory
from bench.errors import PLUGIN_ERRORS, InputError, say

Array = NDArray[Any]
IMAGE_KEYS = IMAGE_WORDS | {"image", "img", "pixel_values"}
LABEL_KEYS = LABEL_WORDS | {"label", "target", "fine_label"}
FORMS = "Give tensors or arrays of images and of labels, or a Dataset or DataLoader of (image, label)."
CHECKED_BYTES = 2**26


def read(images: Any, labels: Any, origin: str) -> Split:
    """With `labels` None, `images` holds both."""
    if labels is None and (isinstance(images, Mapping) or _is_whole_pair(images)):
        images, labels = _parts(images, origin)
    if isinstance(images, str | bytes | os.PathLike):
        raise InputError(f"{origin} is a path or text. {FORMS} `python -m bench run --data` reads folders.")
    try:
        pixels, own_labels = _arrays(images, origin)
        given = None if labels is None else _array(labels)
    except InputError:
        raise
    except PLUGIN_ERRORS as error:
        raise InputError(f"{origin} can't be read ({one_line(error)}). {FORMS}") from error
    classes = given if own_labels is None else own_labels
    if classes is None:
        raise InputError(f"{origin} has no labels. {FORMS}")
    split = make_split(pixels, classes, origin)
    if given is not None and given is not classes and not make_split(pixels, given, origin).labels.equal(split.labels):
        raise InputError(f"{origin} has labels of its own, and `labels` differs from them. Leave `labels` out.")
    return split


def _arrays(source: Any, origin: str) -> tuple[Array, Array | None]:
    if hasattr(source, "__array__") or _is_nested_list(source):
        return _array(source), None
    pixels = list[Array]()
    classes = list[Array]()
    size = 0
    for item in _items(source):
        image, label = _parts(item, origin) if _is_labelled(item) else (item, None)
        image = _array(image)
        label = None if label is None else _array(label)
        if not _is_batch(source, image, label):
            image = image[None]
            label = None if label is None else label[None]
        if pixels and (image.shape[1:], image.dtype.kind) != (pixels[0].shape[1:], pixels[0].dtype.kind):
            first, other = (f"{each.dtype} {each.shape[1:]}" for each in (pixels[0], image))
            raise InputError(
                f"{origin}: image {sum(map(len, pixels))} is {other}, and the first {first}. Make them alike."
            )
        if not pixels or size // CHECKED_BYTES < (size + image.nbytes) // CHECKED_BYTES:
            # Twice, as they are joined into one array.
            require_memory(2 * max(size, image.nbytes * _length(source)), f"{origin}, as it is read,")
        size += image.nbytes
        # Copies, as a loader may fill one buffer again and again.
        pixels.append(image.copy())
        classes += [] if label is None else [label.copy()]
    if not pixels:
        raise InputError(f"{origin}: there are no images.")
    return np.concatenate(pixels), np.concatenate(classes) if classes else None


def _items(source: Any) -> Iterator[Any]:
    if isinstance(source, DataLoader):
        return iter(_whole_and_in_order(source))
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset) and _length(source):
        return (source[index] for index in range(_length(source)))  # not all raise IndexError at their end
    items: Iterator[Any] = iter(source)
    return items


def _whole_and_in_order(loader: DataLoader[Any]) -> Iterable[Any]:
    """`drop_last` would lose images, and `shuffle` would make each call's data another."""
    sampler = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(sampler.data_source)
    if not shuffles and not loader.drop_last:
        return loader
    if type(loader) is not DataLoader:  # it may do more to its batches than its settings say
        if loader.drop_last:
            say(f"Warning: this {type(loader).__name__} has drop_last set, and may leave images out.")
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=None if shuffles or isinstance(loader.dataset, IterableDataset) else sampler,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def _length(source: Any) -> int:
    """0 where it doesn't say."""
    try:
        return len(source)
    except TypeError:
        return 0


def _is_whole_pair(source: Any) -> bool:
    """All the images and all the labels, rather than two labelled images."""
    return isinstance(source, tuple | list) and len(source) == 2 and not _is_labelled(source[1])


def _is_nested_list(source: Any) -> bool:
    return isinstance(source, list | tuple) and all(isinstance(row, list) and not _is_labelled(row) for row in source)


def _is_labelled(item: Any) -> bool:
    if isinstance(item, tuple | list) and item:
        return isinstance(item[0], Image.Image) or getattr(item[0], "ndim", 0) >= 2
    return isinstance(item, Mapping)


def _parts(item: Any, origin: str) -> tuple[Any, Any]:
    """The image and the label. What follows them, such as an index, is left out."""
    if not isinstance(item, Mapping):
        return item[0], item[1] if len(item) > 1 else None
    images, labels = ([key for key in item if key in known] for known in (IMAGE_KEYS, LABEL_KEYS))
    if len(images) != 1 or len(labels) != 1:
        raise InputError(f"{origin} has the keys {', '.join(map(str, item))}. It needs one `image` and one `label`.")
    return item[images[0]], item[labels[0]]


def _is_batch(source: Any, image: Array, label: Array | None) -> bool:
    """Three axes are one image, or a batch of grey ones."""
    if image.ndim != 3 or isinstance(source, Dataset):
        return image.ndim > 3
    if isinstance(source, DataLoader):
        return source.batch_sampler is not None
    return label is not None and label.shape[:1] == image.shape[:1] and len(image) != 3


def _array(values: Any) -> Array:
    if isinstance(values, Tensor):
        values = values.detach().cpu().to_dense()
        values = (values.float() if values.is_floating_point() else values).numpy()
    if isinstance(values, Image.Image):
        shown = viewing.as_shown(values, Path(getattr(values, "filename", "") or "An image"))
        return np.asarray(shown.convert("L" if values.mode in viewing.GREY_MODES else "RGB"))
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return np.stack([_array(each) for each in values])
    return np.asarray(values)
