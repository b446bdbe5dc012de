"""The lock on filesystems and systems that have other rules than Linux's own disks."""

import errno
import os
import threading

import pytest

from mmweights.store import fs, lock
from tests.store.scenarios import get, leftovers, put

fcntl = pytest.importorskip("fcntl")


def test_the_kernels_own_code_for_an_unsupported_lock_is_understood(run, monkeypatch):
    def refuse(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", refuse)
    put(run, 1)
    assert get(run) == (1, 1)


def test_on_nfs_another_users_lock_is_waited_for_and_then_replaced(tmp_path, monkeypatch):
    path = tmp_path / ".lock"
    theirs = lock.Lock(path)
    os.write(theirs.fd, b"theirs")
    is_waiting = threading.Event()

    def open_file(path, flags=os.O_RDONLY, real=fs.open_file):
        if flags & os.O_RDWR and path.exists() and path.read_bytes() == b"theirs":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real(path, flags)

    def flock(fd, how, real=fcntl.flock):
        if how == fcntl.LOCK_EX and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        is_waiting.set()
        real(fd, how)

    monkeypatch.setattr(fs, "open_file", open_file)
    monkeypatch.setattr(fcntl, "flock", flock)
    taken = []
    thread = threading.Thread(target=lambda: taken.append(lock.Lock(path)))
    thread.start()
    assert is_waiting.wait(60)
    assert path.read_bytes() == b"theirs"
    theirs._close()  # As when its job is killed.
    thread.join()
    assert (taken[0].held, path.read_bytes()) == (True, b"")


def test_where_no_open_file_can_be_deleted_the_lock_and_a_killed_draft_still_go(run, monkeypatch):
    def unlink(path, real=fs.unlink):
        if any(fs.is_same_file(fd, path) for fd in fs._writable_fds):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        real(path)

    monkeypatch.setattr(lock, "_WINDOWS", True)
    monkeypatch.setattr(fs, "is_local", lambda fd: False)
    monkeypatch.setattr(fs, "unlink", unlink)
    (run / ".new-0123abcd-0123abcd-1").mkdir(parents=True)
    put(run, 1)
    assert not leftovers(run)
