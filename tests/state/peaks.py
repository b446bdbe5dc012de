"""Print how many MiB each kind of save and load needs. For a process of its own, on Linux."""

import gc
import json
import re
import shutil
import sys
from pathlib import Path

import torch
from torch import nn

from mmweights import CheckpointError, load_flat, save_flat

SIDE, LAYERS = 1024, 32  # 128 MiB of weights, which is twice what a call may use.


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(call):
    """Return the peak and the final resident memory, both above what there was before."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return round(status("VmHWM") - before), round(status("VmRSS") - before)


def network():
    model = nn.Sequential(*(nn.Linear(SIDE, SIDE, device="meta") for _ in range(LAYERS)))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().fill_(1)
    return model


class Average:
    def __init__(self, model, keeps):
        self.values, self.keeps = [p.detach().clone() for p in model.parameters()], keeps

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        if self.keeps:
            self.values = state["values"]
        else:
            for own, saved in zip(self.values, state["values"]):
                own.copy_(saved.to(own.device))


def inspects(module, state, *args):
    assert all(value.max() == 1 for value in state.values())


def transposes(module, state, *args):
    state.update({key: value.t() for key, value in state.items()})


def main(root):
    model, found, run = network(), {}, root / "run"

    def load(name, target=model, opt=None, **options):
        found[name] = measure(lambda: load_flat(target, opt, run, **options))

    def refused():
        try:
            load_flat(model, None, run)
        except CheckpointError:
            return
        raise AssertionError("not refused")

    opt = torch.optim.SGD(model.parameters(), momentum=0.9)
    for parameter in model.parameters():
        opt.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    found["save"] = measure(lambda: save_flat(model, opt, run))
    found["overlap"] = measure(
        lambda: save_flat(model, opt, run, blocking=False, overlap=True).wait()
    )
    load("warm optimizer", opt=opt)
    load("fresh optimizer", opt=torch.optim.SGD(model.parameters()))
    for name, hook in [("idle", lambda *args: None), ("reads", inspects), ("views", transposes)]:
        with model.register_load_state_dict_pre_hook(hook):
            load(f"pre-hook that {name}")
    with model.register_load_state_dict_post_hook(lambda m, _: inspects(m, m.state_dict())):
        load("post-hook")
    with model.register_load_state_dict_pre_hook(lambda *args: None):
        model.append(nn.PReLU())
        found["refusal"] = measure(refused)
        del model[-1]
    with torch.device("meta"):
        empty = nn.Sequential(*(nn.Linear(SIDE, SIDE) for _ in range(LAYERS)))
    load("assign", empty, assign=True)
    shutil.rmtree(run)

    small, module = nn.Linear(1, 1), torch.optim.swa_utils.AveragedModel(model)
    save_flat(small, None, run, extra={"module": module, "object": Average(model, False)})
    load("AveragedModel", small, extra={"module": module})
    load("average that copies", small, extra={"object": Average(model, keeps=False)})
    load("average that keeps", small, extra={"object": Average(model, keeps=True)})
    shutil.rmtree(run)
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
