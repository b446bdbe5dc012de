from collections import defaultdict

import pytest
import torch

from mmweights.transfer import cuda, staging


@pytest.fixture
def staged(monkeypatch):
    """Send every tensor through the staging buffers, and list what happens there."""
    events, lend, make = [], staging.buffer, staging.new_slot

    def noting(name, call):
        return lambda device, size, *more: (events.append((name, size)), call(device, size, *more))[
            1
        ]

    def register(device, address, size):
        events.append(("register", size))
        return lambda: events.append(("unregister", size))

    monkeypatch.setattr(staging, "_ring", defaultdict(list))
    monkeypatch.setattr(staging, "is_remote", lambda tensor: True)
    monkeypatch.setattr(staging, "synchronize", lambda device: events.append(("wait", 0)))
    monkeypatch.setattr(staging, "buffer", noting("copy", lend))
    monkeypatch.setattr(staging, "new_slot", noting("allocate", make))
    monkeypatch.setattr(cuda, "register", register)
    return events


@pytest.fixture
def device(request):
    """Parametrized with "cpu", "staged" or "cuda"."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if request.param == "staged":
        request.getfixturevalue("staged")
    return "cuda" if request.param == "cuda" else "cpu"
