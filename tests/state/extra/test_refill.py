"""A Checkpointer puts saved values into the caller's own containers, and goes on saving them."""

import enum
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass, field, make_dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from mmweights import Checkpointer


def job(run, extra, change=lambda: None):
    with Checkpointer(nn.Linear(1, 1), None, run, extra=extra) as saver:
        change()
        saver.after_step(saver.step + 1)
    return extra


class Allowed:
    def __init__(self, count):
        self.count = count


class Slotted:
    __slots__ = ("count",)

    def __init__(self, count):
        self.count = count


def config(count):
    return pytest.importorskip("omegaconf").OmegaConf.create({"count": count})


def model_of_pydantic(count):
    return pytest.importorskip("pydantic").create_model("Seen", count=(int, ...))(count=count)


Plain, Slots = make_dataclass("Plain", ["count"]), make_dataclass("Slots", ["count"], slots=True)


@pytest.mark.parametrize(
    "kind", [Plain, Slots, Namespace, SimpleNamespace, Allowed, Slotted, config, model_of_pydantic]
)
def test_three_jobs_count_in_the_callers_own_record(run, kind):
    with torch.serialization.safe_globals([Allowed, Slotted]):
        for _ in range(3):
            own = kind(count=0)
            job(run, {"nested": [own]}, lambda own=own: setattr(own, "count", own.count + 1))
    assert own.count == 3


class Stage(enum.Enum):
    WARM, MAIN = range(2)


@dataclass(frozen=True)
class Score:
    value: float


@dataclass
class Progress:
    stage: Stage = Stage.WARM
    last: Score = Score(9.0)
    best: Score | None = None
    scores: list[Score] = field(default_factory=list)
    total: torch.Tensor = field(default_factory=lambda: torch.zeros(2))


def test_fields_keep_their_types_and_their_memory(run):
    job(
        run, {"progress": Progress(Stage.MAIN, Score(2.0), Score(1.0), [Score(3.0)], torch.ones(2))}
    )
    own = Progress()
    scores, total = own.scores, own.total
    job(run, {"progress": own})
    assert (own.stage, own.last, own.best) == (Stage.MAIN, Score(2.0), Score(1.0))
    assert (scores, total.tolist()) == ([Score(3.0)], [1, 1])
    assert own.scores is scores and own.total is total


def test_a_field_or_a_key_at_the_top_that_is_new_keeps_its_value(run):
    job(run, {"record": Plain(4), "args": Namespace(lr=1)})
    record, args = make_dataclass("Plain", ["count", "new"])(0, 7), Namespace(lr=0, new=7)
    extra = job(run, {"record": record, "args": args, "new": 7})
    assert vars(record) == {"count": 4, "new": 7}
    assert (vars(args), extra["new"]) == ({"lr": 1, "new": 7}, 7)


@pytest.mark.parametrize(
    "kind", [dict, OrderedDict, Counter, lambda **items: defaultdict(int, items)]
)
def test_a_dict_has_its_saved_keys_in_their_order(run, kind):
    job(run, {"seen": kind(c=3, a=1)})
    own = kind(a=5, b=5, c=5)
    job(run, {"seen": own})
    assert list(own.items()) == [("c", 3), ("a", 1)]


def test_one_list_in_two_places_takes_no_second_value(run):
    job(run, {"rows": [[1], [2]], "twice": [[3], [3]]})
    extra = job(run, {"rows": [[]] * 2, "twice": [[]] * 2})
    assert extra == {"rows": [[1], [2]], "twice": [[3], [3]]}
    assert extra["twice"][0] is extra["twice"][1]


def test_a_placeholder_of_the_models_own_weights_gets_the_saved_ones(run):
    for last in (1, 2):
        model = nn.Linear(1, 1)
        extra = {"best": model.state_dict()}
        with Checkpointer(model, None, run, extra=extra) as saver:
            if last == 1:
                extra["best"] = {"weight": torch.full((1, 1), 7.0), "bias": torch.full((1,), 8.0)}
            saver.after_step(last)
    assert [tensor.item() for tensor in extra["best"].values()] == [7, 8]
    assert abs(model.weight.item()) <= 1
