"""The first rank's work grows no faster than the number of ranks."""

import cProfile
import pstats
from itertools import pairwise

from tools import plan_scaling


def test_manifest_messages_and_work_grow_linearly_up_to_1024_ranks(tmp_path):
    base, per_rank = plan_scaling.one_rank(layers=1), []
    plan_scaling.measure(base, 3, tmp_path / "imports")
    for ranks in (16, 128, 1024):
        profile = cProfile.Profile()  # Counts calls, which unlike seconds are repeatable.
        cost = profile.runcall(plan_scaling.measure, base, ranks, tmp_path / str(ranks))
        sharded = sum(bool(entry.shape) for entry in base.outline.tensors)
        assert cost.shards == sharded * ranks + len(base.outline.tensors) - sharded
        counts = cost.manifest_bytes, cost.received_bytes, pstats.Stats(profile).total_calls
        per_rank.append([count / ranks for count in counts])
    for fewer, more in pairwise(per_rank):
        assert all(after <= 1.02 * before for before, after in zip(fewer, more)), per_rank
