"""Have one checkpoint do for all, when the ranks of a job each save the same model without a group.

A header's `writer` tells such saves apart: it has the job, the rank and the number of the call.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from mmweights.store.checkpoint import Checkpoint
from mmweights.store.request import SaveRequest


class AlreadySavedError(Exception):
    """Another rank's checkpoint stands for this save. The caller never sees this."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(f"another rank has saved {checkpoint.path}")
        self.checkpoint = checkpoint


class _Peer(NamedTuple):
    """What another rank of this job saved of the same model."""

    checkpoint: Checkpoint
    calls_ahead: int  # By how many calls that rank led this one.


def settle(request: SaveRequest, checkpoints: list[Checkpoint]) -> SaveRequest:
    """Raise AlreadySavedError if this rank need not save. Otherwise return the request to make.

    Rank 0's checkpoint replaces another's, because DDP takes its buffers from rank 0, unless the
    others have already saved a later step.
    """
    if not request.writer:
        return request
    _, rank, _ = request.writer
    same = None
    later = None
    peers = list(_peers(request, checkpoints))
    for checkpoint, calls_ahead in peers:
        steps_ahead = calls_ahead if request.step is None else checkpoint.step - request.step
        if steps_ahead == 0 and calls_ahead >= 0:
            same = checkpoint
        elif steps_ahead > 0 and calls_ahead > 0:
            later = checkpoint
    if later:
        raise AlreadySavedError(same or later)
    if same and rank != 0:
        raise AlreadySavedError(same)
    if request.step is not None:
        return request
    steps_of_this_call = (peer.checkpoint.step for peer in peers if peer.calls_ahead == 0)
    return replace(request, step=next(steps_of_this_call, None))


def _peers(request: SaveRequest, checkpoints: list[Checkpoint]) -> Iterator[_Peer]:
    assert request.writer
    job, rank, call = request.writer
    for checkpoint in checkpoints:
        header = checkpoint.header
        if header and header.writer and header.model == request.provenance.model:
            their_job, their_rank, their_call = header.writer
            if their_job == job and their_rank != rank:
                yield _Peer(checkpoint, their_call - call)
