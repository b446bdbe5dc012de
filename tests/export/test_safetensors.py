"""What `convert` writes is what the safetensors package would have, and that package reads it."""

import json
import tempfile

import pytest
import safetensors.torch
import torch

from mmweights import CheckpointError
from mmweights.export import safetensors as export
from mmweights.state.decode import Decoded
from tests.support import frozen


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(weights, path, dtype=None, shard_size=None, progress=None):
    return export.write(Decoded(weights), path, dtype, shard_size, progress, lambda whole: [whole])


def test_every_dtype_is_written_aligned_and_as_the_package_writes_it(path):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    weights = {}
    for name in names.split():
        dtype = getattr(torch, name)
        weights[name] = torch.ones(3, 3 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    write(weights, path)
    safetensors.torch.save_file(weights, path.with_name("theirs"))
    expected = safetensors.torch.load_file(path.with_name("theirs"))
    assert frozen(safetensors.torch.load_file(path)) == frozen(expected)
    data = path.read_bytes()
    data_start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:data_start])
    for name, tensor in weights.items():
        assert (data_start + header[name]["data_offsets"][0]) % tensor.element_size() == 0


def test_a_cast_of_any_layout_needs_no_scratch_file(path, monkeypatch):
    weights = {
        "large": torch.randn(1100, 1000).T,
        "expanded": torch.randn(1).expand(3, 3),
        "scalar": torch.tensor(0.1, dtype=torch.float64),
        "empty": torch.empty(0, 2),
        "already": torch.randn(3).bfloat16(),
    }
    expected = {name: tensor.bfloat16() for name, tensor in weights.items()}
    untouched = {"count": torch.arange(3), "eight": torch.ones(2).to(torch.float8_e5m2)}
    monkeypatch.delattr(tempfile, "TemporaryFile")
    write(weights | untouched, path, torch.bfloat16)
    assert frozen(safetensors.torch.load_file(path)) == frozen(expected | untouched)


def test_a_cast_that_overflows_is_refused(path):
    with pytest.raises(CheckpointError, match=r"cannot cast big to torch\.float16"):
        write({"big": torch.tensor([1e6])}, path, torch.float16)


def test_shards_and_progress_count_the_bytes_after_the_cast(path):
    seen = []
    weights = {name: torch.ones(10) for name in "abc"}
    files = write(weights, path, torch.float16, 40, lambda *counts: seen.append(counts)).files
    first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
    assert [file.name for file in files] == [first, second, "model.safetensors.index.json"]
    assert json.loads(files[-1].read_bytes()) == {
        "metadata": {"total_size": 60},
        "weight_map": {"a": first, "b": first, "c": second},
    }
    assert seen == [(20, 60), (40, 60), (60, 60)]


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, as quantization libraries make them."""

    @classmethod
    def __torch_dispatch__(cls, *args, **keywords):
        raise NotImplementedError


@pytest.mark.parametrize(
    "name, make, message",
    [
        ("w", lambda: torch.empty(2, device="meta"), "w is not a dense tensor"),
        ("w", torch.nn.UninitializedParameter, "w is not a dense tensor"),
        ("w", lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "w is not a dense"),
        ("__metadata__", lambda: torch.ones(1), "keeps the name __metadata__"),
    ],
    ids=["meta", "lazy", "wrapper", "reserved name"],
)
def test_what_the_format_cannot_hold_is_refused_before_any_file_is_made(path, name, make, message):
    with pytest.raises(CheckpointError, match=message):
        write({name: make()}, path)
    assert list(path.parent.iterdir()) == []
