"""A pytest plugin that runs the tests that need CUDA, and no others, on the simulated device.

tools/run simulate [ARGS]
"""

import hashlib
import multiprocessing
import os
import shlex
import sys

import pytest
from filelock import FileLock

from tests.simdev import simdev

ROOT = simdev.SOURCE.parents[2]
OBSTACLE = simdev.obstacle()
UNSIMULATED = {  # By the words of torch's error.
    "Cannot find a working triton installation": "Triton kernels",
    "dummy base class CUDAGraph": "CUDA graphs",
}


def install_in_children():
    """Go through a stand-in for the interpreter, since tests give children their own PYTHONPATH."""
    folder = simdev.folder() / hashlib.sha256(f"{ROOT}{sys.executable}".encode()).hexdigest()[:16]
    python, path = folder / "python", shlex.quote(f"{folder}:{ROOT}")
    with FileLock(simdev.folder() / "lock"):
        if not os.access(python, os.X_OK):
            folder.mkdir(exist_ok=True)
            (folder / "sitecustomize.py").write_text(
                "import os\nfrom tests.simdev import simdev\n"
                "simdev.install(os.environ.get('SIMDEV_KIND', 'cuda'))\n"
            )
            python.write_text(
                f"#!/bin/sh\nexport PYTHONPATH={path}${{PYTHONPATH:+:$PYTHONPATH}}\n"
                f'exec {shlex.quote(sys.executable)} "$@"\n'
            )
            python.chmod(0o700)
    sys.executable = str(python)
    multiprocessing.set_executable(sys.executable)


def pytest_addoption():
    """This is the earliest hook, and conftest files may ask for CUDA as they are imported."""
    if not OBSTACLE:
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Its kernels' temporaries then take fewer faults.
        simdev.install()
        install_in_children()


def pytest_runtest_makereport(call):
    """A test that comes to something which is not simulated is skipped, and has not failed."""
    for words, feature in UNSIMULATED.items():
        if call.excinfo and words in str(call.excinfo.value):
            with pytest.raises(pytest.skip.Exception) as call.excinfo:
                pytest.skip(f"the simulator has no {feature}")


def needs_cuda(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    has_cuda_parameter = any(isinstance(value, str) and value == "cuda" for value in values)
    return has_cuda_parameter or any("CUDA" in reason for reason in reasons)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not needs_cuda(item)])
    items[:] = filter(needs_cuda, items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    if OBSTACLE:
        pytest.skip(OBSTACLE)
