"""Find where a box of a saved tensor lies among the shards that it was saved in.

A box is a rectangular part of a tensor, given by its start and its shape.
"""

from collections.abc import Iterator
from operator import add, sub
from typing import NamedTuple

from mmweights.format.records import Shape, Shard, TensorInfo
from mmweights.transfer import views

_PART_ELEMENTS = 1 << 19


class Intersection(NamedTuple):
    """The elements that a box and a shard have in common."""

    shard: Shard
    start_in_shard: Shape
    start_in_box: Shape
    shape: Shape


def intersections(info: TensorInfo, start: Shape, shape: Shape) -> Iterator[Intersection]:
    """Yield an intersection for each saved shard that has some of a box."""
    if len(info.shards) == 1 and 0 not in shape:
        yield Intersection(info.shards[0], start, (0,) * len(shape), shape)
        return
    stop = tuple(map(add, start, shape))
    for shard in info.shards:
        shard_stop = map(add, shard.start, shard.shape)
        common_start = tuple(map(max, start, shard.start))
        common_stop = map(min, stop, shard_stop)
        common_shape = tuple(map(sub, common_stop, common_start))
        if min(common_shape) > 0:
            start_in_shard = tuple(map(sub, common_start, shard.start))
            start_in_box = tuple(map(sub, common_start, start))
            yield Intersection(shard, start_in_shard, start_in_box, common_shape)


def small_parts(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the start and shape of boxes of a few MiB that together make up a tensor."""
    return views.boxes(shape, views.dense_strides(shape), _PART_ELEMENTS)
