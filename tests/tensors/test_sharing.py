"""Frozen tensors that have not changed are hard-linked, not written again."""

import errno
import os
import shutil

import pytest
import torch
from torch import nn

from mmweights import load_flat, save_flat
from mmweights.store import fs
from tests.support import flip, state_of

FROZEN = 2 * 256 * 256 * 4


def fine_tune(seed=0):
    torch.manual_seed(seed)
    body = [nn.Linear(256, 256, bias=False).requires_grad_(False) for _ in range(2)]
    model = nn.Sequential(*body, nn.BatchNorm1d(256), nn.Linear(256, 2))
    return model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)


def save_after_a_step(model, opt, run, **options):
    """Return the checkpoint, and the bytes of its files that are links to earlier ones."""
    model(torch.randn(4, 256)).sum().backward()
    opt.step()
    saved = save_flat(model, opt, run, **{"keep": None, **options})
    saved.wait()
    other = fine_tune(seed=1)
    load_flat(other[0], path=saved.path)
    assert state_of(other[0]) == state_of(model)
    return saved.path, sum(s.st_size for f in saved.path.iterdir() if (s := f.stat()).st_nlink > 1)


@pytest.mark.parametrize(
    "options", [{}, {"blocking": False}, {"io": "plain"}, {"keep": 2}], ids=str
)
def test_frozen_weights_are_written_once(run, options):
    model, opt = fine_tune()
    shared = [save_after_a_step(model, opt, run, **options)[1] for _ in range(5)]
    assert shared == [0] + [FROZEN] * 4


def test_each_directory_stands_alone(run, tmp_path):
    model, opt = fine_tune()
    save_after_a_step(model, opt, run)
    save_after_a_step(model, opt, run)[0].rename(tmp_path / "moved")
    shutil.rmtree(run)
    other = fine_tune(seed=1)
    load_flat(*other, tmp_path / "moved")
    assert state_of(*other) == state_of(model, opt)


def test_an_edit_through_data_is_noticed(run):
    model, opt = fine_tune()
    save_after_a_step(model, opt, run)
    model[1].weight.data[-1, -1] += 1
    assert save_after_a_step(model, opt, run)[1] == 0
    assert [save_after_a_step(model, opt, run)[1] for _ in range(2)] == [FROZEN // 2, FROZEN]


def test_a_frozen_tensor_that_keeps_changing_does_not_hold_up_the_rest(run):
    model, opt = fine_tune()
    shared = []
    for _ in range(4):
        model[0].weight.data.mul_(0.99)
        shared.append(save_after_a_step(model, opt, run)[1])
    assert shared == [0, 0, FROZEN // 2, FROZEN // 2]


def test_parameters_that_no_optimizer_holds_count_as_frozen(run):
    model, opt = fine_tune()
    model.requires_grad_(True)
    assert [save_after_a_step(model, opt, run)[1] for _ in range(2)] == [0, FROZEN]


def test_a_damaged_file_is_never_linked(run):
    model, opt = fine_tune()
    file = max(save_after_a_step(model, opt, run)[0].iterdir(), key=os.path.getsize)
    before = file.stat()
    flip(file, FROZEN - 1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert save_after_a_step(model, opt, run)[1] == 0


def test_it_can_be_turned_off(run):
    model, opt = fine_tune()
    assert [save_after_a_step(model, opt, run, share=share)[1] for share in (True, False)] == [0, 0]


def test_a_filesystem_without_links_gets_copies(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links here")

    monkeypatch.setattr(fs, "link", refuse)
    model, opt = fine_tune()
    assert [save_after_a_step(model, opt, run)[1] for _ in range(2)] == [0, 0]
