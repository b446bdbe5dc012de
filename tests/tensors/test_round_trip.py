"""Generated state comes back with the same types, bits, layouts and sharing."""

import datetime as dt
import enum
import tempfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from math import prod
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

from mmweights import CheckpointError, load, load_flat, open_flat, save, save_flat
from mmweights.format.records import MAX_NESTING, WINDOW
from mmweights.tensors.layout import DTYPES
from tests.support import frozen

dtypes = st.sampled_from(list(DTYPES.values()))
shapes = st.lists(st.integers(0, 4), max_size=4)
ios = st.sampled_from(["mmap", "plain"])
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def noise(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = (prod(shape) + 1) * dtype.itemsize
    raw = torch.randint(
        2 if dtype is torch.bool else 256, (size,), generator=generator, dtype=torch.uint8
    )
    return raw.view(dtype)[1:].view(shape)


@st.composite
def laid_out(draw, shape, dtype):
    """Contiguous, permuted, or with gaps."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    base = noise([shape[d] * steps[d] for d in order], dtype, draw(st.integers(0, 99)))
    base = base.permute([order.index(d) for d in range(len(shape))])
    return base[tuple(slice(None, None, step) for step in steps)]


@st.composite
def tensors(draw):
    tensor = draw(laid_out(draw(shapes), draw(dtypes)))
    return tensor.expand(2, *tensor.shape) if draw(st.integers(0, 9)) == 0 else tensor


keys = st.one_of(
    st.text(st.characters(), max_size=5),
    st.integers(),
    st.binary(max_size=3),
    st.none(),
    st.tuples(st.integers(), st.text(max_size=2)),
)
leaves = st.one_of(
    keys,
    tensors(),
    st.booleans(),
    st.floats(),
    st.complex_numbers(),
    st.integers(-(2**200), 2**200),
    st.dates(),
    st.datetimes(timezones=st.none() | st.just(dt.timezone(dt.timedelta(hours=2)))),
    st.times(),
    st.timedeltas(),
    st.fractions(),
    st.decimals(allow_nan=False),
    st.uuids(),
    dtypes,
    st.sets(keys, max_size=3),
    st.frozensets(keys, max_size=3),
    st.builds(range, st.integers()),
    st.builds(Counter, st.text(max_size=4)),
    st.builds(bytearray, st.binary(max_size=3)),
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    arrays.scalar_dtypes().flatmap(arrays.from_dtype),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


def round_trip(tree, io="auto"):
    with tempfile.TemporaryDirectory() as folder:
        save(tree, Path(folder, "t"), io=io)
        return load(Path(folder, "t"), io=io)


@settings(max_examples=200)
@given(trees, ios)
def test_nested_values(tree, io):
    assert frozen(round_trip(tree, io)) == frozen(tree)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_in_every_layout(name):
    base = noise((4, 6), DTYPES[name])
    tree = [base, noise((4, 6), DTYPES[name], 1).t(), noise((4, 6), DTYPES[name], 2)[:, ::2]]
    tree += [noise((), DTYPES[name]), noise((0, 3), DTYPES[name]), base[1:3]]
    assert frozen(round_trip(tree)) == frozen(tree)


@given(st.data(), st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=4), ios)
def test_a_model_loads_in_place_from_any_layout_into_any_other(data, kinds, io):
    ties = data.draw(st.lists(st.integers(0, len(kinds) - 1), max_size=2))

    def build():
        model = nn.Module()
        made = [data.draw(laid_out(*kind)) for kind in kinds]
        for n, tensor in enumerate(made + [made[tie] for tie in ties]):
            model.register_buffer(f"b{n}", tensor)
        return model

    def places(model):
        return [(id(b), b.data_ptr(), b.stride()) for b in model.buffers()]

    source, target = build(), build()
    before = places(target)
    with tempfile.TemporaryDirectory() as run:
        save_flat(source, path=run, io=io)
        load_flat(target, path=run, io=io)
        assert frozen(dict(open_flat(run))) == frozen(dict(source.state_dict()))
    assert frozen(target.state_dict()) == frozen(source.state_dict())
    assert places(target) == before


@pytest.mark.parametrize("io", ["mmap", "plain"])
def test_tensors_larger_than_a_window_in_every_layout(run, io):
    def build(seed, *orders):
        model = nn.Module()
        model.register_buffer("odd", noise((3,), torch.uint8, seed))
        for n, order in enumerate(orders):
            base = noise([(3, 701, 1103)[d] for d in order], torch.int32, seed + n)
            view = base.permute([order.index(d) for d in range(3)])
            model.register_buffer(f"b{n}", view[:, :, ::2] if n == 2 else view)
        return model

    source = build(0, (0, 1, 2), (2, 0, 1), (1, 2, 0), (2, 1, 0))
    target = build(9, (2, 1, 0), (2, 0, 1), (0, 1, 2), (0, 1, 2))
    assert source.b2.nbytes > WINDOW
    save_flat(source, path=run, io=io)
    load_flat(target, path=run, io=io)
    assert frozen(target.state_dict()) == frozen(source.state_dict())


def stored_bytes(tree, tmp_path):
    save(tree, tmp_path / "t")
    return sum(file.stat().st_size for file in (tmp_path / "t").glob("*.bin"))


def test_tied_and_overlapping_tensors_are_stored_once_and_share_again(tmp_path):
    w = torch.randn(32, 32)
    tree = [w, w.detach(), w.t(), w[4:8], w[:, 3], w.view(torch.int16)]
    assert stored_bytes(tree, tmp_path) == w.nbytes
    back = load(tmp_path / "t")
    assert back[0] is back[1]
    w.neg_(), back[0].neg_()
    assert frozen(back) == frozen(tree)


def test_slices_of_a_large_storage_store_themselves_alone(tmp_path):
    flat = torch.randn(1024, 1024)
    assert (
        stored_bytes([flat[0], flat[1], flat[2:][:16, 0], flat[2:][:16, 1]], tmp_path) == 8192 + 128
    )


def test_dense_layouts_are_kept():
    tensor = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert round_trip(tensor).stride() == tensor.stride()


def test_lazy_conjugates_and_negations_are_resolved():
    z = torch.randn(3, dtype=torch.complex64)
    tree = [z, z.conj(), z.conj().imag]
    assert frozen(round_trip(tree)) == frozen(tree)


@pytest.mark.parametrize(
    "value",
    [
        Namespace(lr=0.1, out=Path("a/b")),
        SimpleNamespace(a=1),
        PurePosixPath("/a"),
        PureWindowsPath("C:/a"),
        deque([1, 2], maxlen=3),
        defaultdict(list, a=[1]),
        slice(1, None),
        torch.Size([2, 3]),
        torch.device("cuda:1"),
        torch.channels_last,
        torch.__version__,
        np.dtype("<f2"),
        np.str_(""),
        "\ud800",
        dt.UTC,
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_types(value):
    back = round_trip(value)
    assert (type(back), back) == (type(value), value)
    for attribute in ("maxlen", "default_factory"):
        assert getattr(back, attribute, None) == getattr(value, attribute, None)


def test_awkward_arrays():
    read_only = np.arange(4.0)
    read_only.flags.writeable = False
    record = np.array([(1, "a")], dtype=[("n", "<i4"), ("s", "<U2")])
    tree = [np.arange(6)[::-1], np.arange(6).reshape(2, 3).T, read_only, record, record[0]]
    assert frozen(round_trip(tree)) == frozen(tree)


def test_parameters_and_module_versions_survive():
    back = round_trip([nn.Parameter(torch.ones(2)), nn.BatchNorm1d(2).state_dict()])
    assert type(back[0]) is nn.Parameter and back[0].requires_grad
    assert back[1]._metadata == {"": {"version": 2}}


def test_dataclasses_enums_and_named_tuples_become_plain_data():
    class Mode(enum.Enum):
        FAST = "fast"

    @dataclass
    class Config:
        mode: Mode
        size: tuple

    config = Config(Mode.FAST, namedtuple("Size", "w h")(1, 2))
    assert frozen(round_trip(config)) == frozen({"mode": "fast", "size": (1, 2)})


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        object(),
        np.array([object()]),
        defaultdict(lambda: 0),
        torch.empty(1, device="meta"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_its_key_path(run, value):
    with pytest.raises(CheckpointError, match=r"cannot save extra\.a\.1\.7(\.0)?: "):
        save_flat(nn.Linear(1, 1), path=run, extra={"a": [0, {7: value}]})
    assert not run.exists()


def test_whatever_nesting_saves_also_loads():
    tree = torch.ones(1)
    for _ in range(MAX_NESTING - 1):
        tree = [tree]
    assert frozen(round_trip(tree)) == frozen(tree)
    with pytest.raises(CheckpointError, match="nested over"):
        round_trip([tree])
