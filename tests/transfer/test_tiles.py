"""The hash that a GPU takes tells the changes that matter, and the host agrees with it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mmweights.transfer import tiles
from tests.support import bits

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def hashed(array):
    return tiles.hash_on_host(memoryview(array.tobytes())).tolist()


@given(st.integers(1, 300_000), st.sampled_from([1, 2, 4, 8]), st.data())
def test_any_changed_bit_swap_or_change_of_sign_shows(count, width, data):
    values = np.frombuffer(np.random.default_rng(count).bytes(count * width), f"u{width}")
    first, second = (data.draw(st.integers(0, count - 1)) for _ in range(2))
    flipped, swapped = values.copy(), values.copy()
    flipped[first] ^= 1 << second % (8 * width)
    swapped[[first, second]] = values[[second, first]]
    negated = values ^ values.dtype.type(1 << (8 * width - 1))
    for changed in (flipped, swapped, negated):
        assert (hashed(changed) == hashed(values)) == np.array_equal(changed, values)


@pytest.mark.parametrize("distance", [1, 2, 128, 129, 130, 131, 258, 262, 129 * 131])
def test_a_value_and_its_negative_that_change_places_show(distance):
    """Only their top bits differ, and two such bits cancel in any one sum."""
    values = np.ones(40_000)
    values[0] = -1
    assert hashed(np.roll(values, distance)) != hashed(values)


@pytest.mark.parametrize("side", [129, 131])
def test_permutation_matrices_differ_though_their_rows_and_columns_add_up_alike(side):
    matrices = [np.roll(np.eye(side), shift, 0) for shift in range(side)]
    assert len({tuple(hashed(matrix)) for matrix in matrices}) == side


@cuda
@pytest.mark.parametrize("tiles_in_a_batch", [1, 3, 372])
def test_a_gpu_and_the_host_agree_for_any_size_offset_and_layout(monkeypatch, tiles_in_a_batch):
    monkeypatch.setattr(tiles, "_BATCH", tiles_in_a_batch * tiles.TILE)
    torch.manual_seed(0)
    raw = torch.randint(256, (8 * tiles.TILE,), dtype=torch.uint8).cuda()
    square = torch.randn(700, 900).cuda()
    wave = torch.randn(300, 300, dtype=torch.complex128).cuda()
    tensors = [raw, raw[:1], raw[3:], raw[4:-4], raw[: tiles.TILE], raw[: tiles.TILE + 1]]
    tensors += [
        square[0, 0],
        square,
        square[:, ::3],
        square.T,
        wave.conj(),
        square[:1].expand(9, -1),
    ]
    found = tiles.hash_on_gpu(tensors)
    torch.cuda.synchronize()
    expected = [tiles.hash_on_host(memoryview(bits(tensor))) for tensor in tensors]
    assert found.tolist() == np.concatenate(expected).tolist()
