"""A rank that saves without the others, any of which may be making the same call."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError
from mmweights.ranks.channel import job_cache, position
from mmweights.ranks.meeting import store
from mmweights.store.draft import Request
from mmweights.store.listing import Checkpoint


def _set_once(shared: Any, key: str, value: str, replacing: str = "") -> str:
    """The value that the first rank to come set this key to. This waits for nobody."""
    try:
        return str(shared.compare_set(key, replacing, value), "utf-8")
    except RuntimeError:  # The rank that served the store has finished.
        return value


def writer(run: Path) -> tuple[str, int, int] | None:
    """Job, rank and call number of this save; None outside a job of several ranks."""
    rank, world = position()
    if world == 1:
        return None
    made, shared = job_cache(), store("lone")
    token = made.setdefault("token", secrets.token_hex(8))
    made["job"] = _set_once(shared, "job", made.get("job", token))
    if _set_once(shared, f"{made['job']}/{rank}", token) != token:  # This rank was restarted.
        made["job"] = _set_once(shared, "job", token, replacing=made["job"])
        _set_once(shared, f"{made['job']}/{rank}", token)
    calls = "calls", os.path.realpath(run)
    made[calls] = made.get(calls, 0) + 1
    return made["job"], rank, made[calls]


def replica_check(run: Path, writer: tuple[str, int, int], step: Any) -> Callable[[int], None]:
    """Return a function that refuses any digest of the parameters but the first rank's.

    One rank's checkpoint may stand for another's only if they hold the same parameters. The
    function may be called in the background, and after the process group is gone.
    """
    job, rank, call = writer
    key, shared = f"{job}/{os.path.realpath(run)}/{step}/{call}", store("lone")

    def require_replica(digest: int) -> None:
        first = _set_once(shared, key, f"{rank} {digest}").split()
        if int(first[0]) != rank and int(first[1]) != digest:
            raise CheckpointError(
                f"cannot save to {run}: ranks {first[0]} and {rank} hold different parameters, so "
                "either's checkpoint would be only part of the model. Pipeline stages must save "
                "together, as in save_flat({f'stage{n}': stage}, ..., group=dist.group.WORLD). "
                "Replicas that save at different times must pass step=."
            )

    return require_replica


def _peers(request: Request, found: list[Checkpoint]) -> list[tuple[Checkpoint, int]]:
    """What other ranks of this job saved of the same model, and by how many calls they led."""
    mine = request.writer
    return [
        (c, theirs[2] - mine[2])
        for c in found
        if mine and c.header and (theirs := c.header.writer)
        if theirs[0] == mine[0] and theirs[1] != mine[1] and c.header.model == request.model
    ]


def step_for(request: Request, found: list[Checkpoint]) -> int | None:
    """With no step given, that of another rank's checkpoint from the same call."""
    same = (c.step for c, ahead in _peers(request, found) if not ahead)
    return next(same, None) if request.step is None else request.step


def saved_already(request: Request, found: list[Checkpoint]) -> Checkpoint | None:
    """When every rank of DDP makes the same call, one checkpoint is enough.

    Rank 0's replaces another's, because DDP takes its buffers from rank 0, unless the others
    have already saved a later step.
    """
    same, later = None, None
    for peer, calls_ahead in _peers(request, found):
        ahead = calls_ahead if request.step is None else peer.step - request.step
        if ahead == 0 and calls_ahead >= 0:
            same = peer
        elif ahead > 0 and calls_ahead > 0:
            later = peer
    return (same or later) if later or position()[0] else None
