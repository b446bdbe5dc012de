"""A DataLoader's workers outlive SIGTERM within a block, and never outside one."""

import ctypes
import multiprocessing
import time

import pytest
import torch

from mmweights import Checkpointer
from tests.support import python, steps_in


class Deadlock(torch.utils.data.Dataset):
    """Its worker gets stuck in native code when told to, with the GIL if `library` is PyDLL."""

    def __init__(self, library):
        self.library = library
        self.may_stick, self.is_stuck = multiprocessing.Event(), multiprocessing.Event()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            while not self.may_stick.is_set():
                time.sleep(0.01)
            libc, lock = self.library(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(lock)
            self.is_stuck.set()
            libc.pthread_mutex_lock(lock)
        return index

    def stick(self):
        time.sleep(0.3)  # For the worker to hear that a block has begun or ended.
        self.may_stick.set()
        assert self.is_stuck.wait(60)
        time.sleep(0.1)


def ends(worker, patience):
    worker.terminate()
    worker.join(patience)
    return worker.exitcode is not None


@pytest.mark.parametrize("stuck", ["with no block", "within a block", "after a block"])
def test_a_stuck_worker_ends_on_sigterm_outside_a_block(run, stuck):
    data = Deadlock(ctypes.CDLL if stuck == "within a block" else ctypes.PyDLL)
    others = set(multiprocessing.active_children())
    batches = iter(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"))
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    try:
        if stuck != "with no block":
            with Checkpointer(torch.nn.Linear(1, 1), None, run):
                data.stick() if stuck == "within a block" else time.sleep(0.3)
                assert not ends(worker, 0.3)
        if stuck != "within a block":
            data.stick()
        assert ends(worker, 60)
    finally:
        if worker.is_alive():
            worker.kill()


def test_a_checkpointer_saves_if_torch_has_no_hook_for_its_workers(tmp_path):
    code = """if True:
        import torch, torch.utils.data._utils.signal_handling as handling
        del handling._set_worker_signal_handlers
        from mmweights import Checkpointer
        with Checkpointer(torch.nn.Linear(2, 2), None, "run") as run:
            run.after_step(1)
    """
    python("-c", code, cwd=tmp_path)
    assert steps_in(tmp_path / "run") == [1]
