"""Real full and read-only filesystems, and ones that lack a call."""

import errno
import os
import sys
from contextlib import suppress

import pytest

from mmweights.store import fs, memory
from mmweights.store.lock import signature
from tests.mounts import command, mounted
from tests.store.calls import intercepted
from tests.store.scenarios import SCENARIOS, contents, get, leftovers, put

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mounts, and patches Linux calls")
SIZE = 30_000  # Two data files of 120,000 bytes.


@pytest.fixture
def small(tmp_path):
    with mounted("tmpfs", tmp_path, options="size=2m") as point:
        yield point


def fill(path, leave):
    with suppress(OSError), open(path, "wb", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass
    os.truncate(path, max(0, path.stat().st_size - leave))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"blocking": False},
        {"blocking": False, "overlap": True},
        {"io": "plain"},
        {"step": 2, "again": True},
        {"step": 1, "overwrite": True},
    ],
    ids=str,
)
@pytest.mark.once
@pytest.mark.parametrize("reserving", ["works", "is missing", "reserves nothing"])
def test_a_full_disk_raises_and_loses_nothing(small, monkeypatch, options, reserving):
    if reserving == "is missing":
        monkeypatch.setattr(fs, "reserve", lambda fd, size: False)
    if reserving == "reserves nothing":  # As on copy-on-write: a bare store would be SIGBUS.
        monkeypatch.setattr(fs, "reserve", lambda fd, size: not fs.resize(fd, size))
    run, options = small / "run", {"step": 3, "keep": 1, **options}
    put(run, 2, size=SIZE)
    for leave in (0, 60_000, 180_000, 246_000):  # The last runs out in the manifest.
        fill(small / "ballast", leave)
        with pytest.raises(OSError) as caught:
            put(run, value=9, size=SIZE, **options).wait()
        assert caught.value.errno == errno.ENOSPC
        assert get(run, size=SIZE) == (2, 2)
        assert not leftovers(run)
    (small / "ballast").unlink()
    put(run, value=9, size=SIZE, **options).wait()
    assert get(run, size=SIZE) == (options["step"], 9)


def test_a_quota_error_keeps_its_errno(run):
    def over_quota(name, site, real, *args):
        if name in ("reserve", "write_some"):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return real(*args)

    put(run, 1)
    with intercepted(over_quota), pytest.raises(OSError) as caught:
        put(run, 2, keep=1)
    assert caught.value.errno == errno.EDQUOT
    assert contents(run) == {1: 1}


def test_a_read_only_filesystem_loads(small):
    put(small / "run", 1)
    command("mount", "-o", "remount,ro", small)
    assert get(small / "run") == get(small / "run", assign=True) == (1, 1)
    with pytest.raises(OSError, match="Read-only"):
        put(small / "run", 2)


def refuse(code):
    def call(*args):
        raise OSError(code, os.strerror(code))

    return call


def no_directory_sync(fd, fsync=os.fsync):
    return refuse(errno.EINVAL)() if os.path.isdir(fd) else fsync(fd)


def no_fallocate(*args):
    fs.ctypes.set_errno(errno.EOPNOTSUPP)
    return -1


LACKS = {
    "mmap": lambda patch: patch.setattr(memory, "Mapping", refuse(errno.ENODEV)),
    "madvise": lambda patch: patch.setattr(memory.libc, "madvise", lambda *args: -1),
    "fallocate": lambda patch: patch.setattr(fs.libc, "fallocate", no_fallocate),
    "flock": lambda patch: patch.setattr(fs.fcntl, "flock", refuse(errno.ENOLCK)),
    "leases": lambda patch: patch.setattr(fs.fcntl, "fcntl", refuse(errno.EINVAL)),
    "hard links": lambda patch: patch.setattr(os, "link", refuse(errno.EPERM)),
    "directory sync": lambda patch: patch.setattr(os, "fsync", no_directory_sync),
    "Linux calls": lambda patch: patch.setattr(fs, "LINUX", False),
    "pread and pwrite": lambda patch: [patch.delattr(os, name) for name in ("preadv", "pwrite")],
}


@pytest.mark.parametrize("lack", LACKS)
def test_every_kind_of_save_works_without(tmp_path, monkeypatch, lack):
    LACKS[lack](monkeypatch)
    for name in ("reuse and share", "background", "overlap", "same step", "overwrite", "tree"):
        scenario, run = SCENARIOS[name], tmp_path / name
        scenario.prepare(run)
        scenario.act(run)
        assert contents(run) == scenario.new
        assert not leftovers(run)
    assert get(tmp_path / "background", assign=True) == (3, 3)


@pytest.mark.parametrize(
    ("kind", "io", "mapped"),
    [
        (0xEF53, "auto", {"read", "write"}),
        (0xEF53, "plain", set()),
        (0x9123683E, "auto", {"read"}),
        (0x65735546, "auto", set()),
        (0x6969, "auto", set()),
        (0x0BD00BD0, "auto", set()),
        (0x6969, "mmap", {"read", "write"}),
    ],
    ids=["ext4", "ext4 plain", "btrfs", "FUSE", "NFS", "Lustre", "NFS mmap"],
)
@pytest.mark.once
def test_mapping_is_chosen_by_filesystem(run, monkeypatch, kind, io, mapped):
    seen = set()

    def watch(name, site, real, *args):
        if name == "map_window":
            seen.add("write" if args[3] else "read")
        return real(*args)

    monkeypatch.setattr(fs, "_kind", lambda fd: kind)
    with intercepted(watch):
        put(run, 1, io=io, size=SIZE)
        assert get(run, io=io, size=SIZE) == (1, 1)
    assert seen == mapped


def test_without_locks_only_a_dead_writers_draft_is_cleared(run, monkeypatch):
    monkeypatch.setattr(fs, "lock", lambda fd: False)
    host = signature().split("-")[0]
    alive, remote, dead = (
        run / f".new-00000000-{writer}"
        for writer in (signature(), "00000000-1", f"{host}-99999999")
    )
    for draft in (alive, remote, dead):
        draft.mkdir(parents=True)
    put(run, 1)
    assert set(run.glob(".new-*")) == {alive, remote}
