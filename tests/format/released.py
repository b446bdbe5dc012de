"""Where the checkpoints of each released version are, and the run that they were saved from."""

import numpy as np
import torch
from torch import nn

from tests.support import ROOT

V1 = ROOT / "tests" / "fixtures" / "v1"
V2 = V1.with_name("v2")
V3 = V1.with_name("v3")


def counting(*shape, dtype=torch.float32):
    return (torch.arange(int(np.prod(shape))) / 4).to(dtype).reshape(shape)


def training():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    model[1].weight = model[0].weight
    opt = torch.optim.Adam(model.parameters(), lr=0.5)
    return model, opt, torch.optim.lr_scheduler.StepLR(opt, 3)
