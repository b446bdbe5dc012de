"""mmweights verify: check every byte of a checkpoint or a run."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mmweights.cli import common
from mmweights.errors import (
    CheckpointError,
    DamageError,
    OtherFormatError,
    UnreadableError,
    join_first_few,
    printable,
)
from mmweights.format.side_files import is_cut_off
from mmweights.run import Run
from mmweights.store.reader import Reader
from mmweights.store.url import Location
from mmweights.store.windows import Progress


class _Problem(NamedTuple):
    message: str
    tensors: list[str]  # Those that it costs.


class _Findings(NamedTuple):
    problems: list[_Problem]
    notes: list[str]  # Of what is not damage.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, help="a run, a checkpoint, or another format")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    source = Run(args.path)
    is_foreign = not (common.is_only_ours(source) or _holds_trees(source))
    results = _verify_other_formats(source, progress) if is_foreign else []
    if not results or (
        args.path.is_dir() and source.checkpoints() and not source.is_one_checkpoint()
    ):
        verified = {result["path"] for result in results}
        results += [r for r in _verify_run(source, progress) if r["path"] not in verified]
    are_all_intact = all(result["intact"] for result in results)
    results.sort(key=lambda result: result["step"] if is_foreign else 0)
    return {"checkpoints": results, "exit_code": 0 if are_all_intact else 3}


def _holds_trees(source: Run) -> bool:
    """Return whether a path is a folder such as Lightning's, whose checkpoints have no steps."""
    trees = source.trees() if source.directory.is_dir() else []
    return any(tree.header and tree.header.step is None for tree in trees)


def _verify_run(source: Run, progress: Progress | None) -> Iterator[dict[str, Any]]:
    for checkpoint in reversed(common.require_checkpoints(source)):
        try:
            with source.read(checkpoint) as reader:
                findings = _check(reader, progress)
        except (UnreadableError, OSError) as error:
            findings = _Findings([_Problem(str(error), [])], [])
        if findings.problems and not source.still_has(checkpoint):
            continue  # The trainer retired or replaced it meanwhile, so it is not damaged.
        finite = checkpoint.header and checkpoint.header.finite
        yield _result(checkpoint.location, common.step_of(source, checkpoint), finite, findings)


def _verify_other_formats(source: Run, progress: Progress | None) -> list[dict[str, Any]]:
    """Check a file or a folder in another format, or each stock folder in a Trainer's run."""
    from mmweights.sources import detect, stock

    assert isinstance(source.path, Path)
    found = detect.find(source)
    is_one = found and not detect.is_step_of(found, source.path)
    paths = [source.path] if is_one else stock.by_step(source.path).values()
    return [_verify_other_format(path, progress) for path in paths]


def _verify_other_format(path: Path, progress: Progress | None) -> dict[str, Any]:
    from mmweights.sources import foreign, training_folder

    try:
        source = foreign.file_or_run(Run(path), None)
        with source.open(None, lambda _: None).reader as reader:
            findings = _check(reader, progress)
            unchecked = reader.files_without_checksums()
    except OtherFormatError:
        raise
    except (CheckpointError, OSError) as error:
        return _result(path, 0, None, _Findings([_Problem(str(error), [])], []))
    if path.is_dir() and training_folder.is_folder(os.listdir(path)):
        findings.notes.extend(f"{name} is missing" for name in training_folder.missing_files(path))
    if unchecked:
        findings.notes.append(
            f"No checksums, so only sizes were checked: {join_first_few(unchecked)}"
        )
    return _result(path, reader.manifest.header.step or 0, None, findings)


def _result(path: Location, step: int, finite: object, findings: _Findings) -> dict[str, Any]:
    tensors = [name for problem in findings.problems for name in problem.tensors]
    return {
        "path": str(path),
        "step": step,
        "intact": not findings.problems,
        "finite": finite,
        "problems": [problem.message for problem in findings.problems],
        "damaged_tensors": list(dict.fromkeys(tensors)),
        "notes": findings.notes,
    }


def _check(reader: Reader, progress: Progress | None) -> _Findings:
    findings = _Findings([], [])
    for index, file in enumerate(reader.manifest.files):
        problem = _check_file(reader, index, progress)
        if not problem:
            continue
        if not file.is_side_file or is_cut_off(file.alias, reader.read_as_it_is(index)):
            findings.problems.append(problem)
        else:
            findings.notes.append(f"{file.alias} has been changed or deleted since the save")
    return findings


def _check_file(reader: Reader, index: int, progress: Progress | None) -> _Problem | None:
    try:
        damage = reader.find_damage([index], progress)
    except (DamageError, OSError) as error:
        whole_file = {(index, extent.offset) for extent in reader.manifest.files[index].extents}
        return _Problem(str(error), reader.names(whole_file))
    return _Problem(str(reader.damage(damage)), reader.names(damage)) if damage else None


def show(result: dict[str, Any]) -> str:
    lines = []
    for checkpoint in result["checkpoints"]:
        verdict = "intact" if checkpoint["intact"] else "DAMAGED"
        if checkpoint["finite"] is False:
            verdict += ", but its parameters are not finite"
        lines.append(f"{checkpoint['path']}: {verdict}")
        lines += [f"  {problem}" for problem in checkpoint["problems"]]
        lines += [f"    {name}" for name in checkpoint["damaged_tensors"]]
        lines += [f"  {note}" for note in checkpoint["notes"]]
    return "\n".join(map(printable, lines))
