"""Real filesystems, mounted for one test. It is skipped where mounting is not allowed."""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from mmweights.store.room import give_back_spares


def command(*args):
    try:
        subprocess.run([*map(str, args)], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"{args[0]} is missing, or not allowed here")


@contextmanager
def mounted(kind, base, name="mount", options=""):
    """An overlay's lower layer is base/lower, and FUSE shows base/server."""
    for folder in (name, "lower", "upper", "work", "server"):
        (base / folder).mkdir(exist_ok=True)
    point = base / name
    if kind == "overlayfs":
        layers = f"lowerdir={base}/lower,upperdir={base}/upper,workdir={base}/work"
        command("mount", "-t", "overlay", "-o", f"{layers},redirect_dir=off", "overlay", point)
    elif kind == "FUSE":
        command("bindfs", base / "server", point)
    elif kind == "small ext4":
        command("mkfs.ext4", "-q", "-m0", "-b4096", "-N48", base / "image", "8M")
        command("mount", "-o", "loop", base / "image", point)
    else:
        command("mount", "-t", "tmpfs", "-o", options or "rw", "tmpfs", point)
    try:
        yield point
    finally:
        give_back_spares()
        subprocess.run(["umount", "--lazy", point], check=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def as_user(uid=60001):
    if os.geteuid():
        pytest.skip("only root can become another user")
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
