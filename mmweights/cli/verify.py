"""mmweights verify: check every byte of a checkpoint or a run."""

import argparse
from typing import Any, NamedTuple

from mmweights.cli import common
from mmweights.errors import DamageError, UnreadableError, printable
from mmweights.run import Run
from mmweights.store.checkpoint import Checkpoint
from mmweights.store.reader import Reader
from mmweights.store.windows import Progress


class _Problem(NamedTuple):
    message: str
    tensors: list[str]  # Those that it costs.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=common.path, help="a run, a checkpoint or a manifest")


def run(args: argparse.Namespace, progress: Progress | None) -> dict[str, Any]:
    source = Run(args.path)
    results = []
    for checkpoint in reversed(common.require_checkpoints(source)):
        problems = _problems(source, checkpoint, progress)
        if problems and not source.still_has(checkpoint):
            continue  # The trainer retired or replaced it meanwhile, so it is not damaged.
        tensors = [name for problem in problems for name in problem.tensors]
        results.append(
            {
                "path": str(checkpoint.location),
                "step": common.step_of(source, checkpoint),
                "intact": not problems,
                "finite": checkpoint.header and checkpoint.header.finite,
                "problems": [problem.message for problem in problems],
                "damaged_tensors": list(dict.fromkeys(tensors)),
            }
        )
    are_all_intact = all(result["intact"] for result in results)
    return {"checkpoints": results, "exit_code": 0 if are_all_intact else 3}


def _problems(source: Run, checkpoint: Checkpoint, progress: Progress | None) -> list[_Problem]:
    problems = []
    try:
        with source.read(checkpoint) as reader:
            for index in range(len(reader.manifest.files)):
                if problem := _check_file(reader, index, progress):
                    problems.append(problem)
    except (UnreadableError, OSError) as error:
        problems.append(_Problem(str(error), []))
    return problems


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
    return "\n".join(map(printable, lines))
