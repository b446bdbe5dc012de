"""A blocking save writes large new files around the page cache."""

import errno
import os

import pytest
import torch
from torch import nn

from mmweights import open_flat, save_flat
from mmweights.cli.main import main
from mmweights.format.records import WINDOW
from mmweights.store import fs, writer
from tests.state.resuming import held_from
from tests.support import steps_in

pytestmark = pytest.mark.skipif(not fs.LINUX, reason="needs Linux")


@pytest.fixture
def model(monkeypatch):
    """Two windows and a few bytes, which here is large."""
    monkeypatch.setattr(writer, "_WORTH_DIRECT_WRITES", WINDOW)
    return nn.ParameterList([torch.randn(2 * WINDOW // 4), torch.randn(3)])


@pytest.fixture
def direct(tmp_path, monkeypatch):
    """The offsets of the direct writes that went through."""
    (probe := tmp_path / "probe").touch()
    if (fd := fs.open_direct(probe)) is None:
        pytest.skip("this filesystem has no direct writes")
    is_used = fs.writes_in_place(fd) and not fs.is_in_memory(fd)
    fs.close(fd)
    if not is_used:
        pytest.skip("direct writes are not used on this filesystem")
    offsets, write = [], fs.write_direct

    def noting(fd, data, offset):
        if done := write(fd, data, offset):
            offsets.append(offset)
        return done

    monkeypatch.setattr(fs, "write_direct", noting)
    return offsets


def assert_saved(model, run):
    assert all(map(torch.equal, open_flat(run).values(), model))
    assert main(["verify", str(run)]) == 0


def test_whole_windows_of_a_new_file_are_written_directly(run, model, direct):
    save_flat(model, None, run)
    assert sorted(direct) == [0, WINDOW]
    assert held_from(run) == []
    assert_saved(model, run)


@pytest.mark.parametrize("options", [{"blocking": False}, {"io": "mmap"}, {"io": "plain"}], ids=str)
def test_other_saves_use_the_page_cache(run, model, direct, options):
    save_flat(model, None, run, **options).wait()
    assert direct == []


def test_a_file_that_is_reused_uses_the_page_cache(run, model, direct, only_where_files_are_reused):
    for _ in range(2):
        save_flat(model, None, run, keep=1)
    direct.clear()
    model[0].data.add_(1)
    save_flat(model, None, run, keep=1)
    assert direct == []
    assert_saved(model, run)


def fail_direct(monkeypatch, call, code):
    def is_direct(first, flags):
        flags = flags if call == "open" else fs.fcntl.fcntl(first, fs.fcntl.F_GETFL)
        return flags & os.O_DIRECT

    def failing(first, second, *rest, **options):
        if is_direct(first, second):
            raise OSError(code, os.strerror(code))
        return real(first, second, *rest, **options)

    real = getattr(os, call)
    monkeypatch.setattr(os, call, failing)


@pytest.mark.parametrize(
    ("call", "code"), [("open", errno.EINVAL), ("pwrite", errno.EINVAL), ("pwrite", errno.EFAULT)]
)
def test_where_they_are_refused_the_save_does_without(run, model, direct, monkeypatch, call, code):
    fail_direct(monkeypatch, call, code)
    save_flat(model, None, run)
    assert direct == []
    assert_saved(model, run)


@pytest.mark.parametrize("call", ["open", "pwrite"])
def test_a_failure_of_the_disk_loses_nothing(run, model, direct, monkeypatch, call):
    save_flat(model, None, run, keep=1)
    fail_direct(monkeypatch, call, errno.EIO)
    with pytest.raises(OSError, match="Input/output error"):
        save_flat(model, None, run, keep=1)
    assert (steps_in(run), held_from(run)) == ([1], [])
    assert_saved(model, run)
