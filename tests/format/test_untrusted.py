"""Manifests with valid checksums and wrong contents, and files that are not ours."""

import copy
import os
import random
import resource
import shutil
import sys
import tracemalloc
import warnings
from contextlib import suppress

import msgpack
import pytest
import torch

from mmweights import CheckpointError, load, load_flat, open_flat, save
from mmweights.format import manifest, records
from tests.format.released import V1, training
from tests.support import state_of


class Forgery:
    """A copy of a checkpoint whose manifest can be edited and sealed again."""

    def __init__(self, source, path):
        self.path = shutil.copytree(source, path)
        self.file = self.path / records.MANIFEST
        _, _, head, _, body = msgpack.unpackb(self.file.read_bytes())
        self.header, self.body = msgpack.unpackb(head), msgpack.unpackb(body)

    def seal(self, body=None, version=1):
        body = manifest.pack(self.body) if body is None else body
        self.file.unlink()  # Truncating would make ext4 flush it.
        self.file.write_bytes(manifest.seal(self.header, body, version))
        return self.path


@pytest.fixture
def forged(tmp_path):
    return Forgery(V1 / "run" / "step-00000007", tmp_path / "forged")


def assign(node, path, value):
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value


SHARD = ("tensors", 0, "shards", 0)  # Of shape [4, 3]: file, offset, start, shape, strides.
HALF = [[2, 3], [3, 1]]
WRONG = {
    "parent directory": (("files", 0, "name"), "../model-00000000-0.bin", "file name"),
    "absolute name": (("files", 0, "name"), "/model-00000000-0.bin", "file name"),
    "backslash": (("files", 0, "name"), "..\\model-00000000-0.bin", "file name"),
    "file size": (("files", 0, "size"), 2**40, "size of"),
    "overlapping extents": (("files", 0, "extents", 1, 0), 0, "offset 64"),
    "no checksum": (("files", 0, "extents", 0, 2), [], "1 checksums"),
    "window": (("window",), 2**40, "window"),
    "dtype": (("tensors", 0, "dtype"), "object", "known dtype"),
    "negative size": (("tensors", 0, "shape"), [-4, -3], "not negative"),
    "huge shape": (("tensors", 0, "shape"), [2**40, 2**40], "do not cover"),
    "dimensions": (("tensors", 0, "shape"), [1] * 65, "at most 64"),
    "no such file": ((*SHARD, 0), 9, "an integer from 0 to 1"),
    "past the end": ((*SHARD, 1), 2**40, "within one extent"),
    "into the next extent": ((*SHARD, 1), 32, "within one extent"),
    "misaligned": ((*SHARD, 1), 1, "aligned"),
    "huge stride": ((*SHARD, 4), [2**62, 1], "within one extent"),
    "zero strides": (SHARD, [0, 0, [0, 0], [2**20, 2**20], [0, 0]], "within one extent"),
    "a gap": (SHARD[:-1], [[0, 0, [0, 0], *HALF]], "do not cover"),
    "bytes used twice": (SHARD[:-1], [[0, 0, [0, 0], *HALF], [0, 4, [2, 0], *HALF]], "same extent"),
    "no such tensor": (("state", "weights", "1.bias"), ["tensor", 99], "does not list"),
    "a callable": (("state", "extra", "best"), ["builtins.print", "x"], "unknown kind"),
}


@pytest.mark.parametrize(("path", "value", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_field_is_named(forged, path, value, message):
    assign(forged.body, path, value)
    with pytest.raises(CheckpointError, match=message):
        load(forged.seal())


def test_unknown_fields_are_skipped(forged):
    for fields in (forged.header, forged.body, forged.body["state"], *forged.body["tensors"]):
        fields["later"] = [1]
    assert load(forged.seal())["step"] == 7


def places(node, path=()):
    """Every place in a tree, but only the first few of a long list of numbers."""
    if isinstance(node, dict | list):
        keys = node if isinstance(node, dict) else range(len(node) if len(node) < 99 else 3)
        for key in keys:
            yield (*path, key)
            yield from places(node[key], (*path, key))


ODD = [None, True, -1, 0, 1, 2, 2**31, 2**62, 2**64 - 1, 0.5, "", "x", "uint8", b"", [], {}]
ODD += [[0], [2**40], [0, 2**62], ["list"], ["tensor", 0], ["tensor", -1], {"x": 1}, {b"x": 1}]
ODD += [["range", 0, 2**62, 1], ["set", ["list"]], msgpack.ExtType(1, b"")]


def forgeries(forged, rounds):
    """Each place in turn is removed, or gets an odd value or the value of another place."""
    chance, original = random.Random(0), {"header": forged.header, "body": forged.body}
    packed, everywhere = msgpack.packb(original), [p for p in places(original) if len(p) > 1]
    for path in everywhere * rounds:
        edited = parent = msgpack.unpackb(packed)
        for key in path[:-1]:
            parent = parent[key]
        draw = chance.random()
        if draw < 0.15:
            value = "nothing"
            del parent[path[-1]]
        else:
            value = original
            for key in chance.choice(everywhere):
                value = value[key]
            value = parent[path[-1]] = copy.deepcopy(value) if draw < 0.35 else chance.choice(ODD)
        forged.header, forged.body = edited["header"], edited["body"]
        forged.seal()
        yield f"{path} = {value!r:.80}"


@pytest.fixture
def little_memory():
    """Allocating a further 256 MiB fails, with an error that is not a CheckpointError."""
    if sys.platform != "linux":
        yield
        return
    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def resume(path):
    model, opt, sched = training()
    before = state_of(model, opt, sched)
    try:
        load_flat(model, opt, path, extra={"sched": sched})
    except CheckpointError as error:
        assert "partial" in str(error) or state_of(model, opt, sched) == before
        raise


@pytest.mark.parametrize("source", ["run/step-00000007", "tree"])
def test_generated_manifests_load_or_raise_a_checkpoint_error(tmp_path, source, request):
    forged, crashes = Forgery(V1 / source, tmp_path / "forged"), {}
    readers = [load, lambda path: dict(open_flat(path))] + [resume] * (source != "tree")
    for read in readers:
        read(forged.path)
    request.getfixturevalue("little_memory")
    for change in forgeries(forged, rounds=10 if os.environ.get("MMWEIGHTS_EXHAUSTIVE") else 1):
        for read in readers:
            try:
                with suppress(CheckpointError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    read(forged.path)
            except Exception as error:
                crashes[f"{read.__name__}: {error!r:.150}"] = change
    assert not crashes, "\n".join(f"{change}\n    {crash}" for crash, change in crashes.items())


BOMBS = {
    "array": b"\xdd\xff\xff\xff\xff",
    "map": b"\xdf\xff\xff\xff\xff",
    "string": b"\xdb\xff\xff\xff\xff",
    "nested arrays": b"\xdc\x0f\x00" * 1000 + bytes(4000),
    "nesting": b"\x91" * 100_000,
}


@pytest.mark.parametrize("bomb", BOMBS.values(), ids=BOMBS)
def test_a_length_that_the_bytes_do_not_back_allocates_nothing(bomb):
    for data in (manifest.MAGIC + bomb, manifest.seal({"id": "0" * 8, "time": 0.0}, bomb)):
        tracemalloc.start()
        try:
            with pytest.raises(CheckpointError):
                manifest.decode(data, "bomb")
            assert tracemalloc.get_traced_memory()[1] < 2 << 20
        finally:
            tracemalloc.stop()


def test_an_oversized_manifest_is_refused_unread(forged, little_memory):
    os.truncate(forged.file, records.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(CheckpointError, match="over the limit"):
        load(forged.path)


def test_too_many_tensors_are_refused_before_any_is_looked_at(forged):
    forged.body["tensors"] = [None] * (records.MAX_TENSORS + 1)
    with pytest.raises(CheckpointError, match="at most 2000000"):
        load(forged.seal())


def nested(depth, leaf, wrap):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


def test_nesting_past_the_limit_is_refused(forged):
    forged.body["state"]["extra"]["best"] = nested(
        records.MAX_NESTING + 1, 0, lambda n: ["list", n]
    )
    with pytest.raises(CheckpointError, match="nested"):
        load(forged.seal())


@pytest.mark.parametrize("leaf", [0, torch.ones(1), 2**100], ids=type)
def test_a_save_refuses_the_nesting_that_a_load_would(tmp_path, leaf):
    with pytest.raises(CheckpointError, match=r"cannot save.*nested"):
        for depth in range(records.MAX_NESTING - 3, records.MAX_NESTING + 2):
            tree = nested(depth, leaf, lambda n: [n])
            save(tree, tmp_path / "tree")
            assert load(tmp_path / "tree") == tree


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("format.records.MAX_MANIFEST_BYTES", "over the limit"),
        ("tensors.table.MAX_TENSORS", "most"),
    ],
)
def test_a_save_past_a_limit_is_refused_and_loses_nothing(tmp_path, monkeypatch, limit, message):
    save("old", tmp_path / "tree")
    monkeypatch.setattr(f"mmweights.{limit}", 2)
    with pytest.raises(CheckpointError, match=message):
        save([torch.ones(1) for _ in range(3)], tmp_path / "tree")
    monkeypatch.undo()
    assert load(tmp_path / "tree") == "old"
    assert os.listdir(tmp_path) == ["tree"]


def test_a_newer_version_says_to_upgrade(forged):
    with pytest.raises(CheckpointError, match=r"format version 4.*Upgrade"):
        load(forged.seal(version=4))


@pytest.mark.parametrize("name", ["manifest.msgpack", "model-*.bin"])
def test_a_git_lfs_pointer_is_named(forged, name):
    next(forged.path.glob(name)).write_text("version https://git-lfs.github.com/spec/v1\noid 0\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        load(forged.path)


def test_a_manifest_that_is_another_format_is_named(forged):
    torch.save({}, forged.path / "manifest.msgpack")
    with pytest.raises(CheckpointError, match=r"looks like a torch\.save"):
        load(forged.path)
