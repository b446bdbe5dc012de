"""What a manifest holds of a module: its weights, and the metadata of its submodules."""

from __future__ import annotations

from typing import NamedTuple

from mmweights.errors import ManifestError
from mmweights.format.records import Node
from mmweights.state.names import under

PLAIN_VERSION = {"version": 1}  # Most modules' metadata. A manifest leaves it unsaid.


class SavedModule(NamedTuple):
    """A module's state_dict, with nodes for values."""

    weights: dict[str, Node]  # By name.
    metadata: dict[str, Node]  # By the prefix of a submodule.
    has_versions: bool = True  # Otherwise they are unknown, and load_state_dict is told none.

    def as_record(self, class_name: str) -> dict[str, Node]:
        """Return the record for a module in `extra`. Its names must start with its label."""
        return {
            "class": class_name,
            "kind": "module",
            "state": self.weights,
            "metadata": self.metadata,
        }

    @classmethod
    def from_record(cls, record: dict[str, Node], label: str) -> SavedModule:
        """Check the record of a module in `extra`, and take its label off its names."""
        weights = _by_own_name(record["state"], label)
        metadata = _by_own_name(record.get("metadata") or {}, label)
        # A record with no class was made from a bare state_dict, which may have lost its versions.
        return cls(weights, metadata, has_versions=bool(metadata or record["class"]))


def _by_own_name(section: Node, label: str) -> dict[str, Node]:
    if type(section) is not dict or not set(map(type, section)) <= {str}:
        raise ManifestError("the manifest holds a malformed module")
    return under(f"{label}.", section)
