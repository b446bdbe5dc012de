"""A rank that saves without a group, while any of the others may be making the same call.

Such ranks never wait for each other. They leave notes in the job's store, and the first one counts.
"""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmweights.errors import CheckpointError
from mmweights.ranks import meeting
from mmweights.ranks.job import job_cache, rank_and_world_size


@dataclass(frozen=True)
class LoneSave:
    """One call of such a rank. It may be used in the background, and after the job has ended."""

    run: Path
    job: str  # An id that all ranks of this job share.
    rank: int
    call: int  # How many times this rank has saved to the run, this time included.
    key: str  # The same on each rank that makes this call.
    store: Any

    @staticmethod
    def begin(run: Path, step: int | None) -> LoneSave | None:
        """Count a save and return it. Return None outside a job of several ranks."""
        rank, world_size = rank_and_world_size()
        if world_size == 1:
            return None
        store = meeting.store("lone")
        job = _job_id(store, rank)
        real_path = os.path.realpath(run)
        call = job_cache().get(("calls", real_path), 0) + 1
        job_cache()["calls", real_path] = call
        return LoneSave(run, job, rank, call, f"{job}/{real_path}/{step}/{call}", store)

    @property
    def writer(self) -> tuple[str, int, int]:
        """What a checkpoint's header records of this save."""
        return self.job, self.rank, self.call

    def require_replica(self, digest: int) -> None:
        """Raise unless the first rank to make this call had the same digest of its parameters.

        One rank's checkpoint may stand for another's only if they hold the same parameters.
        """
        first = _set_once(self.store, self.key, f"{self.rank} {digest}")
        first_rank, first_digest = map(int, first.split())
        if first_rank != self.rank and first_digest != digest:
            raise CheckpointError(
                f"cannot save to {self.run}: ranks {first_rank} and {self.rank} hold different "
                "parameters, so either's checkpoint would be only part of the model. Pipeline "
                "stages must save together, as in save_flat({f'stage{n}': stage}, ..., "
                "group=dist.group.WORLD). Replicas that save at different times must pass step=."
            )


def _job_id(store: Any, rank: int) -> str:
    """Return an id that all ranks share, and that changes when torchrun restarts them."""
    cache = job_cache()
    token = cache.setdefault("token", secrets.token_hex(8))
    job = _set_once(store, "job", cache.get("job", token))
    was_restarted = _set_once(store, f"{job}/{rank}", token) != token
    if was_restarted:
        job = _set_once(store, "job", token, replacing=job)
        _set_once(store, f"{job}/{rank}", token)
    cache["job"] = job
    return job


def _set_once(store: Any, key: str, value: str, replacing: str = "") -> str:
    """Set a key unless another rank has done so, and return the value that it now has."""
    try:
        return str(store.compare_set(key, replacing, value), "utf-8")
    except RuntimeError:  # The rank that served the store has finished.
        return value
