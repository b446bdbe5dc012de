"""Pick from decoded contents what `convert`'s --model-key and --optimizer-key name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmweights.errors import CheckpointError, join_first_few
from mmweights.sources import keys
from mmweights.state.decode import Decoded


def select(contents: Decoded, model_keys: Sequence[str], optimizer_keys: Sequence[str]) -> Decoded:
    """Return the models and the optimizers with these keys, or with none given, the usual ones."""
    if contents.is_tree:
        return keys.split_contents(contents, model_keys, optimizer_keys)
    if not model_keys and not optimizer_keys:
        return contents
    # An optimizer that was not asked for counts the parameters of another model.
    optimizers = _select_optimizers(contents.optimizers, optimizer_keys)
    if contents.optimizers and not optimizers:
        contents = contents.with_note(
            "Left out the optimizer state; --optimizer-key keeps one by its name."
        )
    contents = replace(contents, optimizers=optimizers)
    return _select_models(contents, model_keys) if model_keys else contents


def _select_optimizers(optimizers: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        if name not in optimizers:
            known = join_first_few(key for key in optimizers if key) or "none by name"
            raise CheckpointError(f"there is no optimizer {name!r}; found {known}")
    if len(names) == 1:
        return {"": optimizers[names[0]]}
    return {name: optimizers[name] for name in names}


def _select_models(contents: Decoded, model_keys: Sequence[str]) -> Decoded:
    """Replace the weights by modules in `extra`, such as "ema", or by those with some prefixes."""
    extra = contents.extra
    if all(key.partition(".")[0] in extra for key in model_keys):
        part = keys.split(extra, model_keys)
        extra = part.extra
    else:
        part = keys.split(contents.state_dict(), model_keys)
    return replace(
        contents,
        weights=part.weights,
        metadata=part.metadata,
        parts=part.parts,
        extra=extra,
        pretrained=None,  # It describes the whole model.
    )
