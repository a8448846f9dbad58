from pathlib import Path

import numpy as np
import pytest
import torch

from bench.store import checksum, states
from bench.store.cell_folder import Block
from bench.store.notes import RedoToken
from bench.store.store import Store


def with_each_byte_changed(content):
    return (content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :] for place in range(len(content)))


def test_a_change_to_any_byte_of_a_record_is_noticed():
    content = RedoToken(value="7").to_bytes()
    assert RedoToken.from_bytes(content, Path()).value == "7"
    for changed in with_each_byte_changed(content):
        with pytest.raises(ValueError):  # noqa: PT011
            RedoToken.from_bytes(changed, Path())


def test_a_change_to_any_byte_of_a_fitted_state_is_noticed():
    file = Path("state.safetensors")
    cpu = torch.device("cpu")
    states.Fitted.of({"k": torch.ones(2)}, 1.5, cpu).save(file)
    assert states.load(file, cpu).seconds == 1.5
    for changed in with_each_byte_changed(file.read_bytes()):
        file.write_bytes(changed)
        assert states.load(file, cpu) is None


def test_text_that_looks_like_a_checksum_is_kept():
    text = checksum.placeholder().replace("0", "a")
    assert RedoToken.from_bytes(RedoToken(value=text).to_bytes(), Path()).value == text


def test_a_block_that_is_moved_to_another_cell_is_damaged():
    store = Store(Path("results"))
    labels = np.arange(3)
    store.cell("one").write((0, 3), Block(labels, labels), None)
    store.cell("one").path.rename(store.cell("other").path)
    assert list(store.cell("other").damage(with_examples=False)) == [(0, 3)]
