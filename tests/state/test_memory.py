import gc
import json
import os
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

from mmweights import load_flat, save_flat
from tests.state.resuming import held_from
from tests.support import python, tiny_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_no_call_needs_a_second_copy_or_leaves_one(tmp_path, monkeypatch):
    # So that freed tensors go back to the system at once, and resident memory means live memory.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    found = json.loads(python("-m", "tests.state.peaks", tmp_path).stdout)
    print(found)
    assert len(found) == 13
    assert {name: peak for name, (peak, _) in found.items() if peak > 64}.keys() == {
        "fresh optimizer"
    }
    peak, left = found.pop("fresh optimizer")
    assert 128 <= left <= peak <= 128 + 64  # Its momentum is as large as the weights.
    assert left <= 128 + 16
    assert {name: left for name, (_, left) in found.items() if left > 16} == {}


def test_nothing_keeps_the_objects_alive_after_a_call(run):
    gc.disable()
    try:
        tiny_run(0, 1)  # The imports of torch's first optimizer keep their callers' frames.
        model, opt = tiny_run(0, 1)
        model.register_load_state_dict_pre_hook(lambda *args: None)
        ema = torch.optim.swa_utils.AveragedModel(model)
        save_flat(model, opt, run, extra={"ema": [ema]})
        load_flat(model, opt, run, extra={"ema": [ema]})
        watched = [weakref.ref(thing) for thing in (ema, model, opt, model[0].weight)]
        del model, opt, ema
        assert [reference() for reference in watched] == [None] * 4
    finally:
        gc.enable()


def test_a_thousand_saves_leave_no_descriptor_mapping_thread_or_object(run, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    model = torch.nn.Linear(2, 2)
    opt = torch.optim.SGD(model.parameters())

    # Python 3.12.3 never frees an interned string, and pathlib interns each file's name.
    interned = sys.getunicodeinternedsize if sys.version_info[:2] == (3, 12) else int

    def after(saves):
        for step in range(saves):
            save_flat(model, opt, run, blocking=step % 10 > 0).wait()
            if step % 50 == 0:
                load_flat(model, opt, run)
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("\n")
        return len(os.listdir("/proc/self/fd")), maps, sys.getallocatedblocks() - interned()

    threads, (descriptors, maps, blocks) = threading.active_count(), after(20)
    now = after(1000)
    assert held_from(run) == []
    assert now[0] <= descriptors
    assert now[1] <= maps + 20
    assert now[2] <= blocks + 900  # Less than one for each save.
    assert threading.active_count() <= threads + 1  # The last background one may be ending.
