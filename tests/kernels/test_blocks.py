"""Eager kernels read the scores a block of rows at a time, and so never copy them whole."""

import tracemalloc

import numpy as np
import pytest
from support.helpers import assert_close

from keras_perplexity import Perplexity
from keras_perplexity._kernels.blocks import slice_rows

MIB = 2**20


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_each_row_once_and_keep_to_their_size(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(2, 6)
    shape = tuple(rng.integers(1, 7, size=rank))
    block_size = rng.integers(1, 60)
    # A row is never cut, even if it is longer than a block.
    largest_allowed = max(block_size, shape[-1])

    blocks = list(slice_rows(shape, block_size))

    visits = np.zeros(shape, "int32")
    for block in blocks:
        assert visits[block].size <= largest_allowed
        visits[block] += 1
    assert (visits == 1).all()


@pytest.mark.usefixtures("both_installs")
def test_numpy_input_is_not_copied():
    vocab_size = 2**16
    uniform_row = np.zeros(vocab_size, "float16")
    # A copy of this view would take 128 MiB.
    logits = np.broadcast_to(uniform_row, (8, 129, vocab_size))[:, :-1]
    labels = np.zeros((8, 128), "int32")

    tracemalloc.start()
    result = Perplexity(from_logits=True)(labels, logits)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert_close(result, vocab_size)
    assert peak_bytes < 32 * MIB
