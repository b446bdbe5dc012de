"""The store's tests again: on other filesystems, really mounted, and as a user who is not root.

Those marked `once` are left out: they are slow, or simulate or mount a disk of their own.
"""

import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.mounts import command, mounted
from tests.support import ROOT

pytestmark = pytest.mark.once
TESTS = [
    "store",
    # These test the layers above, but what they check is on the disk.
    "run/test_background.py",
    "run/test_damage.py",
    "run/test_nothing_unasked.py",
    "run/test_run_machine.py",
    "tensors/test_sharing.py",
]


def run_the_tests(directory, *before):
    options = ["-q", "-x", "-m", "not once", "-p", "no:cacheprovider", f"--basetemp={directory}/t"]
    paths = [ROOT / "tests" / name for name in TESTS]
    pytest_ = [*before, sys.executable, "-B", "-m", "pytest", *options, *paths]
    done = subprocess.run(pytest_, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.parametrize(
    "kind",
    [
        "overlayfs",
        pytest.param("FUSE", marks=pytest.mark.long),
        pytest.param("tmpfs", marks=pytest.mark.long),
    ],
)
def test_on(kind, tmp_path):
    with mounted(kind, tmp_path) as point:
        run_the_tests(point)


@pytest.mark.long
def test_as_another_user():
    # It may read anything, since Python itself can be in root's home, and may change nothing more.
    caps = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    become = ["setpriv", "--reuid=60001", "--regid=60001", "--clear-groups", *caps]
    command(*become, "true")
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, 60001, 60001)
        run_the_tests(home, *become, "env", f"HOME={home}", "USER=other", "LOGNAME=other")
