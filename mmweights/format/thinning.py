"""Take the optimizers out of a manifest, so that their files can be deleted."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mmweights.errors import ManifestError
from mmweights.format import nodes
from mmweights.format.records import DATA_FILE, Contents, Manifest, Node


def optimizer_files(names: Iterable[str]) -> list[str]:
    """Return those of a checkpoint's files that have the role of the optimizer."""
    return [name for name in names if name.startswith("optimizer-") and DATA_FILE.fullmatch(name)]


def without_optimizers(manifest: Manifest) -> Manifest:
    """Return a manifest that lists only what the weights, `extra` and `info` need."""
    saved = manifest.contents
    common = _without_optimizers(saved.sections)
    by_rank = [_without_optimizers(saver.own) for saver in saved.ranks]
    rows = sorted({row for sections in (common, *by_rank) for row in nodes.rows(sections)})
    if not all(0 <= row < len(manifest.tensors) for row in rows):
        raise ManifestError("the manifest refers to a tensor that it does not list")
    needed = {shard.file for row in rows for shard in manifest.tensors[row].shards}
    files = [n for n, file in enumerate(manifest.files) if file.role != "optimizer" or n in needed]
    new_numbers = {old: new for new, old in enumerate(files)}
    tensors = []
    for row in rows:
        info = manifest.tensors[row]
        shards = tuple(shard._replace(file=new_numbers[shard.file]) for shard in info.shards)
        tensors.append(info._replace(shards=shards))
    names = {info.name for info in tensors}
    return replace(
        manifest,
        header=replace(manifest.header, resumable=False, thinned=True),
        files=tuple(manifest.files[number] for number in files),
        tensors=tuple(tensors),
        ties=[tie for tie in manifest.ties if not names.isdisjoint(tie)],
        contents=_renumbered(saved, common, by_rank, rows),
    )


def _without_optimizers(sections: dict[str, dict[str, Node]]) -> dict[str, dict[str, Node]]:
    """Drop the optimizers, also those in `extra`, and the gradients that only they would use."""
    objects = {}
    for key, record in sections["objects"].items():
        if record.get("kind") != "optimizer":
            objects[key] = {field: node for field, node in record.items() if field != "inner"}
    return sections | {"optimizers": {}, "gradients": {}, "objects": objects}


def _renumbered(
    saved: Contents, common: dict[str, Any], by_rank: list[dict[str, Any]], rows: list[int]
) -> Contents:
    """Return contents with these sections, for a table that has only some of the rows."""
    new_rows = {old: new for new, old in enumerate(rows)}
    ranks = tuple(
        saver._replace(own=nodes.renumber(own, new_rows))
        for saver, own in zip(saved.ranks, by_rank)
    )
    return replace(saved, **nodes.renumber(common, new_rows), ranks=ranks)
