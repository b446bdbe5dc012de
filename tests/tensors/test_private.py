"""If a new torch moves one of its private interfaces, the test that names it fails."""

import weakref

import pytest
import torch
from torch import nn

from mmweights.tensors import private


def test_only_classes_that_intercept_nothing_are_ordinary():
    class Marked(nn.Parameter):
        pass

    class Tagged(torch.Tensor):
        pass

    kinds = [torch.Tensor, nn.Parameter, Marked, Tagged, nn.UninitializedParameter]
    assert [private.is_ordinary(kind) for kind in kinds] == [True, True, True, False, False]


def test_the_version_counts_writes_through_views():
    tensor = torch.zeros(4)
    before = private.version(tensor)
    tensor.sum()
    assert private.version(tensor) == before
    tensor.detach()[1:].add_(1)
    assert private.version(tensor) != before
    with torch.inference_mode():
        assert private.version(torch.zeros(1)) is None


@pytest.mark.parametrize("watched", [False, True])
def test_a_swap_keeps_the_object_its_class_and_its_attributes(watched):
    live = nn.Parameter(torch.empty(2, device="meta"))
    live.note, reference = "kept", weakref.ref(live) if watched else lambda: live
    other = torch.ones(2, requires_grad=True)
    private.swap(live, other)
    assert (type(live), live.note, live.tolist()) == (nn.Parameter, "kept", [1, 1])
    assert other.is_meta
    assert reference() is live
    live.sum().backward()
    assert live.grad.tolist() == [1, 1]


def test_a_sparse_tensor_gives_its_parts_uncoalesced():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert [part.tolist() for part in private.coo_parts(tensor)] == [[[1, 1]], [2, 3]]


def test_quantized_tensors_are_made_from_their_integers():
    values = torch.tensor([[2], [4]], dtype=torch.int8)
    assert private.quantized(values, 0.5, 2, None).dequantize().tolist() == [[0], [1]]
    scales, zeros = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 1])
    assert private.quantized(values, scales, zeros, 0).dequantize().tolist() == [[2], [6]]
