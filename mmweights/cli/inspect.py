"""mmweights inspect"""

import argparse
import json
import time
from collections import Counter
from typing import Any

from mmweights.cli import common
from mmweights.errors import size
from mmweights.format import lightning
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
    reader, result = common.open_any(args.path, args.step, lambda r: _report(r, args, progress))
    reader.close()
    return result


def _report(reader: Reader, args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    manifest = reader.manifest
    header, saved, files = manifest.header, manifest.contents, manifest.files
    names: dict[int, list[str]] = {}
    for name, row in common.rows_by_name(manifest).items():
        names.setdefault(row, []).append(name)
    chosen = [i for i, own in names.items() if any(common.matches(n, args.filter) for n in own)]
    tensors = []
    for row in chosen:
        info = manifest.tensors[row]
        shards = [{**s._asdict(), "file": files[s.file].stored} for s in info.shards]
        first = shards[0] if len(shards) == 1 else {}
        tensors.append(
            {"name": names[row][0], "dtype": info.dtype, "shape": info.shape}
            | {"bytes": info.nbytes, "file": first.get("file"), "offset": first.get("offset")}
            | {"shards": shards}
        )
    if args.stats:
        from mmweights.tensors import statistics

        for tensor, found in zip(tensors, statistics.of_each(reader, chosen, progress)):
            tensor["stats"] = {key: common.number(value) for key, value in found.items()}

    def shown(node: Any) -> Any:
        return describe(node, lambda row: f"<tensor {reader.info(row).name}>")

    sizes: Counter[str] = Counter()
    if lightning.is_lightnings(manifest):
        role = common.role_of(manifest)
        for row, info in enumerate(manifest.tensors):
            sizes[role(row) or ""] += info.nbytes
    else:
        for file in files:
            sizes[file.role] += file.size
    return {
        "path": str(reader.path),
        "format_version": manifest.version,
        "step": lightning.step_of(manifest),
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(header.time)),
        "metric": common.number(header.metric),
        "mode": header.mode,
        "world_size": saved.world,
        "bytes": dict(sizes),
        "optimizers": [
            {"name": name, "class": record["class"], "groups": shown(record.get("groups"))}
            for name, record in saved.optimizers.items()
        ],
        "objects": {key: record["class"] for key, record in saved.objects.items()},
        "extra": list(saved.extra),
        "extra_values": {key: shown(node) for key, node in saved.extra.items()},
        "finite": header.finite,
        "tensors": tensors,
        "ties": [names[row] for row in chosen if len(names[row]) > 1],
    }


def show(result: dict[str, Any]) -> str:
    sizes = ", ".join(f"{role} {size(count)}" for role, count in result["bytes"].items())
    facts = [
        ("checkpoint", result["path"]),
        ("step", result["step"]),
        ("saved", result["time"]),
        ("size", f"{size(sum(result['bytes'].values()))} ({sizes or 'no tensors'})"),
    ]
    if result["metric"] is not None:
        facts.append(("metric", f"{common.cell(result['metric'])} ({result['mode']})"))
    if result["world_size"] > 1:
        facts.append(("ranks", result["world_size"]))
    for optimizer in result["optimizers"]:
        facts.append((f"optimizer {optimizer['name']}", optimizer["class"] or "(converted)"))
        groups = optimizer["groups"] if isinstance(optimizer["groups"], list) else []
        for n, group in enumerate(g for g in groups if isinstance(g, dict)):
            settings = (f"{key}={value}" for key, value in group.items() if key != "param_names")
            facts.append((f"  group {n}", " ".join(settings)))
    if extra := [*(f"{k} ({kind})" for k, kind in result["objects"].items()), *result["extra"]]:
        facts.append(("extra", ", ".join(extra)))
    for key, value in result["extra_values"].items():
        text = json.dumps(value, ensure_ascii=False)
        facts.append((f"  {key}", text if len(text) <= 200 else f"{text[:200]} ..."))
    if not result["finite"]:
        facts.append(("parameters", "not finite"))
    facts += [("tie", " = ".join(tie)) for tie in result["ties"]]

    stats = _STATS if any("stats" in tensor for tensor in result["tensors"]) else ()
    rows: list[list[Any]] = [["name", "dtype", "shape", "file", "offset", *stats]]
    for t in result["tensors"]:
        file = f"{len(t['shards'])} shards" if len(t["shards"]) > 1 else t["file"]
        values = [t["stats"].get(key) for key in stats]
        rows.append([t["name"], t["dtype"], list(t["shape"]), file, t["offset"], *values])
    return common.table(facts) + "\n\n" + common.table(rows)
