"""mmweights diff"""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.format import lightning
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", type=common.path, help="a checkpoint in any format, or a run for its newest"
    )
    parser.add_argument("b", type=common.path, help="the one to compare it with")
    common.add_filter(parser)
    parser.add_argument("--weights", action="store_true", help="leave out all but the weights")
    parser.add_argument("--exit-code", action="store_true", help="exit with 3 if they differ")


def _rows(reader: Reader, args: argparse.Namespace) -> dict[str, int]:
    role = common.role_of(reader.manifest)
    return {
        name: row
        for name, row in common.rows_by_name(reader.manifest).items()
        if common.matches(name, args.filter)
        if not args.weights or role(row) in ("model", None)
    }


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    with (
        common.open_any(args.a, None, lambda _: None)[0] as a,
        common.open_any(args.b, None, lambda _: None)[0] as b,
    ):
        from mmweights.tensors import statistics

        old, new = _rows(a, args), _rows(b, args)
        shared = [name for name in old if name in new]
        changed = []
        pairs = [(old[name], new[name]) for name in shared]
        for name, change in zip(shared, statistics.changes(a, b, pairs, progress)):
            if change is not None:
                before, after = a.info(old[name]), b.info(new[name])
                changed.append(
                    {"name": name, "dtype": [before.dtype, after.dtype]}
                    | {"shape": [list(before.shape), list(after.shape)]}
                    | {key: common.number(value) for key, value in change.items()}
                )
    added, removed = [n for n in new if n not in old], [n for n in old if n not in new]
    return {
        "a": str(a.path),
        "b": str(b.path),
        "steps": [lightning.step_of(reader.manifest) for reader in (a, b)],
        "added": added,
        "removed": removed,
        "changed": changed,
        "unchanged": len(shared) - len(changed),
        "exit_code": 3 if args.exit_code and (added or removed or changed) else 0,
    }


def show(result: dict[str, Any]) -> str:
    rows: list[list[Any]] = [["", "name", "elements", "max change", "relative", ""]]
    rows += [["+", name, "", "", "", ""] for name in result["added"]]
    rows += [["-", name, "", "", "", ""] for name in result["removed"]]
    for c in result["changed"]:
        kinds = ", ".join(f"{x} to {y}" for x, y in (c["dtype"], c["shape"]) if x != y)
        rows.append(["~", c["name"], *map(c.get, ("elements", "max_abs", "relative")), kinds])
    counts = ", ".join(f"{len(result[key])} {key}" for key in ("added", "removed", "changed"))
    summary = f"{counts}, {result['unchanged']} unchanged"
    if None not in result["steps"] and len(set(result["steps"])) > 1:
        summary += " from step {} to step {}".format(*result["steps"])
    return f"{common.table(rows)}\n{summary}" if len(rows) > 1 else summary
