"""mmweights inspect: show what a checkpoint holds."""

import argparse
import json
from collections import Counter
from typing import Any

from mmweights.cli import common
from mmweights.errors import size
from mmweights.format import lightning
from mmweights.format.records import Manifest
from mmweights.format.values import describe
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress

_STATS = ("min", "max", "mean", "nan", "inf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, help="a run, or a checkpoint in any format")
    parser.add_argument("--step", type=common.step, help="a number or 'best' (default: newest)")
    common.add_filter(parser)
    summary = "read the values: min, max and mean of the finite ones, and NaN and Inf counts"
    parser.add_argument("--stats", action="store_true", help=summary)


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    opened = common.open_and_check(args.path, args.step, lambda r: _report(r, args, progress))
    opened.reader.close()
    return opened.result


def _report(reader: Reader, args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    manifest = reader.manifest
    header = manifest.header
    saved = manifest.contents
    names = _wanted_names(manifest, args.filter)
    tensors = [_tensor_entry(manifest, row, tied[0]) for row, tied in names.items()]
    if args.stats:
        from mmweights.tensors import statistics

        for entry, stats in zip(tensors, statistics.of_each(reader, list(names), progress)):
            entry["stats"] = {key: common.number(value) for key, value in stats.items()}

    def as_json(node: Any) -> Any:
        return describe(node, lambda row: f"<tensor {reader.info(row).name}>")

    return {
        "path": str(reader.path),
        "format_version": manifest.version,
        "step": lightning.step_of(manifest),
        "time": common.timestamp(header.time),
        "metric": common.number(header.metric),
        "mode": header.mode,
        "world_size": saved.world,
        "bytes": _bytes_by_role(manifest),
        "optimizers": [
            {"name": name, "class": record["class"], "groups": as_json(record.get("groups"))}
            for name, record in saved.optimizers.items()
        ],
        "objects": {key: record["class"] for key, record in saved.objects.items()},
        "extra": list(saved.extra),
        "extra_values": {key: as_json(node) for key, node in saved.extra.items()},
        "info": {key: as_json(node) for key, node in saved.info.items()},
        "finite": header.finite,
        "thinned": header.thinned,
        "tensors": tensors,
        "ties": [tied for tied in names.values() if len(tied) > 1],
    }


def _wanted_names(manifest: Manifest, pattern: str) -> dict[int, list[str]]:
    """Return all the names of each row that has one which matches."""
    names: dict[int, list[str]] = {}
    wanted = set()
    for name, row in common.rows_by_name(manifest).items():
        names.setdefault(row, []).append(name)
        if common.matches(name, pattern):
            wanted.add(row)
    return {row: tied for row, tied in names.items() if row in wanted}


def _tensor_entry(manifest: Manifest, row: int, name: str) -> dict[str, Any]:
    info = manifest.tensors[row]
    shards = [
        {**shard._asdict(), "file": manifest.files[shard.file].stored} for shard in info.shards
    ]
    only_shard = shards[0] if len(shards) == 1 else {}
    return {
        "name": name,
        "dtype": info.dtype,
        "shape": info.shape,
        "bytes": info.nbytes,
        "file": only_shard.get("file"),
        "offset": only_shard.get("offset"),
        "shards": shards,
    }


def _bytes_by_role(manifest: Manifest) -> dict[str, int]:
    sizes: Counter[str] = Counter()
    if lightning.is_lightnings(manifest):
        for info, role in zip(manifest.tensors, common.roles(manifest)):
            sizes[role or ""] += info.nbytes
    else:
        for file in manifest.files:
            sizes[file.role] += file.size
    return dict(sizes)


def show(result: dict[str, Any]) -> str:
    return f"{common.table(_facts(result))}\n\n{common.table(_tensor_rows(result['tensors']))}"


def _facts(result: dict[str, Any]) -> list[tuple[str, Any]]:
    by_role = ", ".join(f"{role} {size(count)}" for role, count in result["bytes"].items())
    facts = [
        ("checkpoint", result["path"]),
        ("step", result["step"]),
        ("saved", result["time"]),
        ("size", f"{size(sum(result['bytes'].values()))} ({by_role or 'no tensors'})"),
    ]
    if result["metric"] is not None:
        facts.append(("metric", f"{common.cell(result['metric'])} ({result['mode']})"))
    if result["world_size"] > 1:
        facts.append(("ranks", result["world_size"]))
    for optimizer in result["optimizers"]:
        facts += _optimizer_facts(optimizer)
    if result["thinned"]:
        facts.append(("optimizer", "dropped"))
    objects = [f"{key} ({kind})" for key, kind in result["objects"].items()]
    if objects or result["extra"]:
        facts.append(("extra", ", ".join(objects + result["extra"])))
    facts += _value_facts(result["extra_values"])
    if result["info"]:
        facts += [("info", ", ".join(result["info"])), *_value_facts(result["info"])]
    if not result["finite"]:
        facts.append(("parameters", "not finite"))
    return facts + [("tie", " = ".join(tie)) for tie in result["ties"]]


def _value_facts(values: dict[str, Any]) -> list[tuple[str, Any]]:
    facts = []
    for key, value in values.items():
        text = json.dumps(value, ensure_ascii=False)
        facts.append((f"  {key}", text if len(text) <= 200 else f"{text[:200]} ..."))
    return facts


def _optimizer_facts(optimizer: dict[str, Any]) -> list[tuple[str, Any]]:
    facts = [(f"optimizer {optimizer['name']}", optimizer["class"] or "(converted)")]
    if isinstance(optimizer["groups"], list):
        groups = [group for group in optimizer["groups"] if isinstance(group, dict)]
        for number, group in enumerate(groups):
            settings = [f"{key}={value}" for key, value in group.items() if key != "param_names"]
            facts.append((f"  group {number}", " ".join(settings)))
    return facts


def _tensor_rows(tensors: list[dict[str, Any]]) -> list[list[Any]]:
    stats = _STATS if any("stats" in tensor for tensor in tensors) else ()
    rows: list[list[Any]] = [["name", "dtype", "shape", "file", "offset", *stats]]
    for tensor in tensors:
        shard_count = len(tensor["shards"])
        file = f"{shard_count} shards" if shard_count > 1 else tensor["file"]
        place = [tensor["name"], tensor["dtype"], list(tensor["shape"]), file, tensor["offset"]]
        rows.append(place + [tensor["stats"].get(key) for key in stats])
    return rows
