"""mmweights diff: compare the tensors of two checkpoints."""

import argparse
from typing import Any

from mmweights.cli import common
from mmweights.format import lightning
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", type=common.path, help="a checkpoint in any format, or a run for its newest"
    )
    parser.add_argument("b", type=common.path, help="the one to compare it with")
    common.add_filter(parser)
    parser.add_argument("--weights", action="store_true", help="leave out all but the weights")
    parser.add_argument("--exit-code", action="store_true", help="exit with 3 if they differ")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    with _open(args.a) as a, _open(args.b) as b:
        old_rows = _wanted_rows(a, args)
        new_rows = _wanted_rows(b, args)
        shared = {name: (row, new_rows[name]) for name, row in old_rows.items() if name in new_rows}
        changed = _changes(a, b, shared, progress)
    added = [name for name in new_rows if name not in old_rows]
    removed = [name for name in old_rows if name not in new_rows]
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


def _open(location: Location) -> Reader:
    return common.open_and_check(location, None, lambda _: None).reader


def _wanted_rows(reader: Reader, args: argparse.Namespace) -> dict[str, int]:
    roles = common.roles(reader.manifest)
    rows = {}
    for name, row in common.rows_by_name(reader.manifest).items():
        is_weight = roles[row] in ("model", None)
        if common.matches(name, args.filter) and (is_weight or not args.weights):
            rows[name] = row
    return rows


def _changes(
    a: Reader, b: Reader, rows: dict[str, tuple[int, int]], progress: Progress | None
) -> list[dict[str, Any]]:
    """Describe the tensors that differ. `rows` has each name's row in `a` and in `b`."""
    from mmweights.tensors import statistics

    changed = []
    for name, change in zip(rows, statistics.changes(a, b, list(rows.values()), progress)):
        if change is None:
            continue
        old_row, new_row = rows[name]
        old = a.info(old_row)
        new = b.info(new_row)
        entry: dict[str, Any] = {"name": name, "dtype": [old.dtype, new.dtype]}
        entry["shape"] = [list(old.shape), list(new.shape)]
        entry |= {key: common.number(value) for key, value in change.items()}
        changed.append(entry)
    return changed


def show(result: dict[str, Any]) -> str:
    rows: list[list[Any]] = [["", "name", "elements", "max change", "relative", ""]]
    rows += [["+", name, "", "", "", ""] for name in result["added"]]
    rows += [["-", name, "", "", "", ""] for name in result["removed"]]
    for entry in result["changed"]:
        figures = [entry.get(key) for key in ("elements", "max_abs", "relative")]
        pairs = entry["dtype"], entry["shape"]
        remark = ", ".join(f"{old} to {new}" for old, new in pairs if old != new)
        rows.append(["~", entry["name"], *figures, remark])
    counts = ", ".join(f"{len(result[key])} {key}" for key in ("added", "removed", "changed"))
    summary = f"{counts}, {result['unchanged']} unchanged"
    old_step, new_step = result["steps"]
    if None not in (old_step, new_step) and old_step != new_step:
        summary += f" from step {old_step} to step {new_step}"
    return f"{common.table(rows)}\n{summary}" if len(rows) > 1 else summary
