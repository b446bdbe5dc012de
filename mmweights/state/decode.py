"""Turn a checkpoint's contents into ordinary state_dicts, with no live objects to load into."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeGuard

from mmweights.format.contents import for_first_rank
from mmweights.format.records import Contents, Manifest, Node, Pretrained
from mmweights.state import handlers
from mmweights.state.handlers import modules, optimizers
from mmweights.state.live import object_label

LABELS_KEY = "safetensors_metadata"  # Where a run keeps a converted file's labels, in `extra`.


@dataclass(frozen=True)
class Decoded:
    """What a checkpoint in any format holds, as torch has it. `Contents` has nodes instead."""

    weights: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # The `_metadata` of a state_dict.
    # Each optimizer's state_dict, by name. A lone one has the empty name.
    optimizers: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # An object is there as its state_dict.
    info: dict[str, Any] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)  # The models' names, if there are several.
    step: int | None = None
    labels: dict[str, str] = field(default_factory=dict)  # A safetensors file's own metadata.
    pretrained: Pretrained | None = None
    converted: bool = False  # It began in another format, so no live model has described it.
    is_tree: bool = False  # Then `tree` is all that there is: what `save` or torch.save was given.
    tree: Any = None
    placeholders: tuple[str, ...] = ()  # The names of what a pickle's reader could not rebuild.
    notes: tuple[str, ...] = ()  # What `convert` should tell its user.
    # These three are for another trainer's folder.
    folder: str = ""  # Its name.
    rng: dict[str, Any] = field(default_factory=dict)  # The global generators' states.
    absent: dict[str, str] = field(default_factory=dict)  # The usual files that it lacks, by kind.

    def with_note(self, note: str) -> "Decoded":
        return replace(self, notes=(*self.notes, note))

    def state_dict(self) -> Any:
        """Return the weights as a module's `state_dict` would, with its layers' versions."""
        state_dict: Any = OrderedDict(self.weights)
        if self.metadata:
            state_dict._metadata = OrderedDict(self.metadata)
        return state_dict

    def optimizer_state(self) -> Any:
        """Return the state_dict of a lone optimizer, or else those of all by name."""
        return self.optimizers.get("", self.optimizers)


def of_manifest(
    manifest: Manifest, decode: Callable[[Node], Any], with_optimizer: bool = True
) -> Decoded:
    """Return what `save` was given, or a run's state as its first rank saw it."""
    saved = manifest.contents
    if saved.is_tree:
        return Decoded(is_tree=True, tree=decode(saved.tree))
    of_first_rank = for_first_rank(saved)
    return Decoded(
        weights={name: decode(node) for name, node in saved.weights.items()},
        metadata=_decode_metadata(saved, decode),
        optimizers=_decode_optimizers(of_first_rank, decode) if with_optimizer else {},
        extra=_decode_extra(of_first_rank, decode, with_optimizer),
        info={key: decode(node) for key, node in saved.info.items()},
        parts=saved.parts,
        step=manifest.header.step,
        pretrained=saved.pretrained,
        converted=saved.converted,
    )


def _decode_metadata(saved: Contents, decode: Callable[[Node], Any]) -> dict[str, Any]:
    # A file that was converted may have had no versions, and none must be made up for it.
    if saved.converted and not saved.metadata:
        return {}
    return modules.export_metadata(saved.weights, saved.metadata, decode)


def _decode_optimizers(saved: Contents, decode: Callable[[Node], Any]) -> dict[str, Any]:
    return {
        name: optimizers.export(record, name, decode) for name, record in saved.optimizers.items()
    }


def _decode_extra(
    saved: Contents, decode: Callable[[Node], Any], with_optimizer: bool
) -> dict[str, Any]:
    """Return the plain values, and then the state of each object."""
    keys = extra_keys(saved)
    if not with_optimizer:
        keys = [key for key in keys if saved.objects.get(key, {}).get("kind") != "optimizer"]
    return {key: extra_value(saved, key, decode) for key in keys}


def extra_keys(saved: Contents) -> list[str]:
    return list(saved.extra | saved.objects)


def extra_value(saved: Contents, key: str, decode: Callable[[Node], Any]) -> Any:
    """Return a plain value of `extra`, or an object's state_dict."""
    if key not in saved.objects:
        return decode(saved.extra[key])
    record = saved.objects[key]
    return handlers.for_record(record).export(record, object_label(key), decode)


def restore_labels(contents: Decoded) -> Decoded:
    """Return a run's contents with the labels that it kept in `extra` as labels again."""
    labels = contents.extra.get(LABELS_KEY)
    if not _are_labels(labels):
        return contents
    extra = {key: value for key, value in contents.extra.items() if key != LABELS_KEY}
    return replace(contents, labels=labels, extra=extra)


def _are_labels(value: Any) -> TypeGuard[dict[str, str]]:
    if not isinstance(value, dict):
        return False
    return all(type(key) is str and type(text) is str for key, text in value.items())
