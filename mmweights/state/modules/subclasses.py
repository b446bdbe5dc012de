"""Match weights that are tensor subclasses around other tensors, such as torchao's."""

from typing import Any

import torch
from torch import nn

from mmweights.format import nodes
from mmweights.format.records import Node
from mmweights.state.pairing import why_unfit
from mmweights.state.plan import Copy, LoadContext
from mmweights.tensors import classes, codec
from mmweights.tensors.table import Table


def inner_copies(name: str, node: Node, live: Any, load: LoadContext) -> list[Copy] | None:
    """Return the copies that load a subclass through the tensors inside it.

    Return None unless the saved one is of the same class and has the same settings. It does if the
    live one would be saved as the same node, but for the numbers of its rows.
    """
    if not classes.is_wrapper(live) or live.is_meta:
        return None
    table = Table()
    live_node = codec.encode(live, name, table, "model")
    live_rows = nodes.rows(live_node)
    saved_rows = nodes.rows(node)
    if len(live_rows) != len(saved_rows):
        return None
    saved_row_of = dict(zip(live_rows, saved_rows))
    new_rows = [saved_row_of[row] for row in range(len(table.entries))]
    if nodes.renumber(live_node, new_rows) != node:
        return None
    copies = [(saved_row_of[row], table.wholes[row]) for row in live_rows]
    if any(why_unfit(load.loader.info(row), inner) for row, inner in copies):
        return None
    return copies


def replacement_for(node: Node, live: Any, load: LoadContext) -> nn.Parameter | None:
    """Return a saved subclass to put in the place of a parameter on the meta device, or None.

    That is how torchao loads a quantized weight with assign=True.
    """
    # This makes a new object, which a tie or an optimizer would not refer to.
    is_unshared = len(load.names.parameters.get(id(live), ())) == 1 and not load.resuming
    if not (load.assign and is_unshared and live.is_meta and "subclass" in nodes.tags(node)):
        return None
    value = codec.decode(node, load.loader.mapped, load.loader.check)
    if not classes.is_wrapper(value) or value.shape != live.shape:
        return None
    return nn.Parameter(value, requires_grad=False)


def why_not_copyable(value: Any, live: Any) -> str | None:
    """Return why `live.copy_(value)` would fail, or None. Either may be a subclass."""
    if value.shape != live.shape:
        return f"saved {list(value.shape)}, model has {list(live.shape)}"
    if not (classes.is_wrapper(value) or classes.is_wrapper(live)):
        return None
    try:  # Only the classes know what they can be copied from.
        with torch.no_grad():
            live.clone().copy_(value)
    except Exception:
        return (
            f"saved a {type(value).__name__}, which the model's {type(live).__name__} cannot take"
        )
    return None
