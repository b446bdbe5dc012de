"""Resume every optimizer of three libraries through torch.save and through mmweights.

    python -m tools.sweep_optimizers [TEXT]

Only optimizers whose name holds TEXT are tried. Exits with 1 if one resumes exactly through
torch.save and not here.
"""

import importlib
import inspect
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mmweights import CheckpointError, load_flat, save_flat

LIBRARIES = ("pytorch_optimizer", "heavyball", "torchao.optim")
STEPS = 7
Make = Callable[[nn.Module], Any]


def optimizers(library: str) -> Iterator[tuple[str, Any]]:
    for name, kind in inspect.getmembers(importlib.import_module(library), inspect.isclass):
        if issubclass(kind, torch.optim.Optimizer) and not inspect.isabstract(kind):
            yield name, kind


def makers(kind: Any) -> list[Make]:
    """Return the ways in which these libraries want to be called."""

    def groups(model: nn.Module) -> list[dict[str, Any]]:
        return [{"params": [p], "use_muon": p.ndim > 1} for p in model.parameters()]

    return [
        lambda model: kind(model.parameters()),
        lambda model: kind(model.parameters(), lr=1e-3),
        lambda model: kind(groups(model)),
        lambda model: kind(model.parameters(), num_iterations=100),
        lambda model: kind(model.parameters(), num_data=100),
        lambda model: kind(model.parameters(), torch.optim.AdamW),
        lambda model: kind(torch.optim.AdamW(model.parameters())),
        lambda model: kind([p for p in model.parameters() if p.ndim > 1]),
        lambda model: kind([{"params": [*model.parameters()], "optimizer": torch.optim.AdamW}]),
        lambda model: kind(model),
        lambda model: kind(model, model.parameters(), torch.optim.AdamW),
    ]


def seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def build(make: Make, number: int) -> tuple[nn.Module, Any]:
    seed(number)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 8))
    return model, make(model)


def train(model: nn.Module, opt: Any) -> list[torch.Tensor]:
    seed(2)
    if hasattr(opt, "train"):  # As schedule-free optimizers have.
        opt.train()
    for _ in range(STEPS):
        batch = torch.randn(16, 8)

        def closure(batch: torch.Tensor = batch) -> Any:
            with torch.enable_grad():
                model.zero_grad()
                loss = model(batch).square().mean()
                loss.backward(create_graph=hasattr(opt, "update_period"))  # For a Hessian.
            return loss

        closure()
        opt.step(closure)
    return [p.detach().clone() for p in model.parameters()]


def classes_named(names: list[str]) -> set[Any]:
    """Return what has one of these names in any module of the libraries."""
    classes = set()
    for module_name, module in sys.modules.copy().items():
        if module_name.startswith(LIBRARIES):
            classes |= {vars(module)[name] for name in names if name in vars(module)}
    return classes


def allowing(call: Callable[[], object]) -> int:
    """Allow each class that a call asks for, as its user would. Return how many there were."""
    try:
        call()
        return 0
    except CheckpointError as error:
        named = re.findall(r"add_safe_globals\(\[(\w+)\]\)", str(error))
        found = classes_named(named)
        if not found - set(torch.serialization.get_safe_globals()):
            raise
    torch.serialization.add_safe_globals([*found])
    return 1 + allowing(call)


def compare(make: Make, folder: Path) -> tuple[bool, str]:
    """Return whether torch.save resumes exactly, and what becomes of it here."""
    model, opt = build(make, 0)
    train(model, opt)
    expected = train(model, opt)

    def is_exact(resume: Callable[[nn.Module, Any, nn.Module, Any], object]) -> bool:
        first = build(make, 0)
        train(*first)
        second = build(make, 1)
        resume(*first, *second)
        pairs = zip(train(*second), expected)
        return all(torch.equal(a.view(torch.int32), b.view(torch.int32)) for a, b in pairs)

    def through_torch(model: nn.Module, opt: Any, new_model: nn.Module, new_opt: Any) -> None:
        torch.save([model.state_dict(), opt.state_dict()], folder / "state.pt")
        weights, state = torch.load(folder / "state.pt", weights_only=False)
        new_model.load_state_dict(weights)
        new_opt.load_state_dict(state)

    allowed = []

    def through_ours(model: nn.Module, opt: Any, new_model: nn.Module, new_opt: Any) -> None:
        allowed.append(allowing(lambda: save_flat(model, opt, folder / "run")))
        allowed.append(allowing(lambda: load_flat(new_model, new_opt, folder / "run")))

    try:
        theirs = is_exact(through_torch)
    except Exception:
        theirs = False
    before = torch.serialization.get_safe_globals()
    try:
        exact = is_exact(through_ours)
    except Exception as error:
        return theirs, f"{type(error).__name__}: {error}"[:300]
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)
    if not exact:
        return theirs, "inexact"
    return theirs, "exact with a class allowed" if any(allowed) else "exact"


def usable(kind: Any) -> Make | None:
    """Return the first way to make an optimizer of this class with which it trains."""
    for make in makers(kind):
        with suppress(Exception):
            train(*build(make, 0))
            return make
    return None


def main(text: str = "") -> int:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.compiler.set_stance("force_eager")
    worse = 0
    for library in LIBRARIES:
        counts: Counter[str] = Counter()
        for name, kind in optimizers(library):
            if text not in name:
                continue
            make = usable(kind)
            if make is None:
                counts["could not be trained"] += 1
                print(f"  {name}: could not be trained")
                continue
            with tempfile.TemporaryDirectory() as folder:
                theirs, ours = compare(make, Path(folder))
            is_exact = ours.startswith("exact")
            counts.update({"tried": 1, "exact through torch.save": theirs, "exact here": is_exact})
            counts["needed a class allowed"] += ours.endswith("allowed")
            worse += theirs and not is_exact
            if ours != "exact" or not theirs:
                stock = "exact" if theirs else "not exact"
                print(f"  {name}: {stock} through torch.save; here {ours}")
        print(f"{library}: {dict(counts)}", flush=True)
    print(f"Exact through torch.save and not here: {worse}")
    return int(bool(worse))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
