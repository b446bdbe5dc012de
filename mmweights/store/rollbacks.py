"""The marks that keep a roll-back in force: empty files beside the checkpoints of a run.

A dropped checkpoint can outlast its roll-back: in a mirror, in a Trainer's folder, or after a kill.
A mark's name has the step and the time, so whoever lists the run learns of it with no further read.
"""

import re
from collections.abc import Iterable
from math import inf

from mmweights.format.records import Rollback

_MARK = re.compile(r"\.rollback-([0-9]{1,19})-([0-9]{1,10}\.[0-9]{1,20})")


def mark_name(rollback: Rollback) -> str:
    step, time = rollback
    return f".rollback-{step}-{time!r}"


def marked(names: Iterable[str]) -> frozenset[Rollback]:
    """Return the roll-backs that have marks among the names in a run."""
    matches = map(_MARK.fullmatch, names)
    return frozenset((int(match[1]), float(match[2])) for match in matches if match)


def essential(rollbacks: Iterable[Rollback]) -> list[Rollback]:
    """Return, oldest first, the roll-backs that no later one has gone back as far as."""
    result = []
    lowest_step: float = inf
    for step, time in sorted(rollbacks, key=lambda rollback: (-rollback[1], rollback[0])):
        if step < lowest_step:
            result.append((step, time))
            lowest_step = step
    return result[::-1]
