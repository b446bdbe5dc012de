"""The files beside a model's weights that people edit, re-encode or delete.

The manifest lists them, so that they are mirrored and retired with their checkpoint. But a change
to one is not damage, since no tensor depends on it.
"""

import json
import re
from typing import Any

TRAINER_STATE = "trainer_state.json"
_TEXT_SUFFIXES = (".json", ".md", ".txt", ".jinja", ".yaml", ".yml")
TRAINING_ARGUMENTS = "training_args.bin"  # A pickle, which some sites strip.


def is_side_file(alias: str) -> bool:
    return alias.endswith(_TEXT_SUFFIXES) or alias == TRAINING_ARGUMENTS


def is_cut_off(alias: str, data: bytes | None) -> bool:
    """Return whether a side file is the Trainer's state, and ends before its JSON does."""
    if alias != TRAINER_STATE or data is None:
        return False
    try:
        json.loads(data)
    except json.JSONDecodeError as error:
        # The Trainer indents all but the last brace. With that, the mistake is somebody's edit.
        return not error.doc.rstrip().endswith("\n}")
    except (ValueError, RecursionError):
        return True
    return False


def best_step(trainer_state: Any) -> int | None:
    """Return the step of the folder that a Trainer's state calls its best.

    That is not always `best_global_step`, which may be a step that was evaluated and not saved.
    """
    path = trainer_state.get("best_model_checkpoint") if isinstance(trainer_state, dict) else None
    match = re.search(r"checkpoint-([0-9]{1,19})$", str(path))
    return int(match[1]) if match else None
