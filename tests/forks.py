"""Real processes that cost no imports: each is a fork of one server, which pays for them once.

A fork starts with no save behind it and with CUDA not yet started, and it can be killed. It cannot
show what an import does, or how an interpreter starts and exits: use `support.python` for those.
"""

import multiprocessing
import os
import pickle
import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.support import ROOT

TIMEOUT = 600  # Seconds. Only a test that is failing waits this long.
PRELOADED = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    # These import torchao, which starts CUDA if there is a GPU, and CUDA does not survive a fork.
    *([] if torch.cuda.is_available() else ["transformers.trainer", "peft"]),
    "mmweights.loading",
    "mmweights.reading",
    "mmweights.saving",
]

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or an import that asks for CUDA spoils forks.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)


@dataclass(frozen=True)
class Finished:
    """How a fork ended. `result` is what its function returned, or None if it never did."""

    returncode: int
    stdout: str
    stderr: str
    result: object


def call_in_fork(function, *args, cwd=ROOT, check=True):
    """Call a module's function in a fork that has this process's environment, and wait for it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = context.Process(
            target=_fork_main, args=(function, args, folder, cwd, dict(os.environ))
        )
        process.start()
        try:
            process.join(TIMEOUT)
            assert not process.is_alive(), f"{function.__name__} hangs"
        finally:
            stop(process)
        result = folder / "result"
        finished = Finished(
            returncode=process.exitcode,
            stdout=(folder / "stdout").read_text(),
            stderr=(folder / "stderr").read_text(),
            result=pickle.loads(result.read_bytes()) if result.exists() else None,
        )
    assert not check or finished.returncode == 0, finished.stdout + finished.stderr
    return finished


def run_in_fork(script, *args, **options):
    """Run a script as `python SCRIPT ARGS` would, but in a fork."""
    return call_in_fork(_run_script, str(script), *map(str, args), **options)


def stop(process):
    """Kill a fork if it is still running."""
    if process.is_alive():
        process.kill()
        process.join()


def _fork_main(function, args, folder, cwd, environment):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with open(folder / name, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    # The server has the environment of whichever test started it.
    os.environ.clear()
    os.environ.update(environment)
    result = function(*args)
    (folder / "result").write_bytes(pickle.dumps(result))


def _run_script(script, *args):
    sys.argv = [script, *args]
    runpy.run_path(script, run_name="__main__")
