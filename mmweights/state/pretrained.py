"""What transformers and PEFT need beside a model's weights. Neither is imported here."""

import copy
import json
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmweights.format.records import Pretrained
from mmweights.state.names import Tree

_adapters: WeakKeyDictionary[nn.Module, tuple[object, dict[str, str]]] = WeakKeyDictionary()


def is_adapted(model: Any) -> bool:
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def is_transformers(model: Any) -> bool:
    loaded = sys.modules.get("transformers.modeling_utils")
    return bool(loaded and isinstance(model, loaded.PreTrainedModel))


def active_adapter(model: Any) -> Any:
    active = getattr(model, "active_adapters", ["default"])
    return (active() if callable(active) else active)[0]


def describe(tree: Tree) -> Pretrained | None:
    """None for any other model, and for one whose config cannot be written."""
    with suppress(Exception):
        if is_adapted(tree.root):
            return Pretrained(_adapter_config(tree.root), _adapter_names(tree))
        if is_transformers(tree.root):
            return Pretrained(_configs(tree.root))
    return None


def _configs(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _adapter_config(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.peft_config[active_adapter(model)])
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.inference_mode = True
    config.base_model_name_or_path = (
        config.base_model_name_or_path or getattr(base, "name_or_path", "") or None
    )
    fields = config.to_dict()
    if config.task_type is None:  # AutoPeftModel finds the class by this.
        fields["auto_mapping"] = {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        }
    return {"adapter_config.json": json.dumps(fields, indent=2, sort_keys=True, default=sorted)}


def _adapter_names(tree: Tree) -> dict[str, str]:
    """Found by giving PEFT tensors with no values, and seeing which it keeps."""
    model, peft = tree.root, sys.modules["peft"]
    shapes = {
        tree.to_name(k): t.shape for k, t in model.state_dict().items() if isinstance(t, Tensor)
    }
    adapter = active_adapter(model)
    if (known := _adapters.get(model)) and known[0] == (adapter, shapes):
        return known[1]
    twins = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    written = peft.get_peft_model_state_dict(
        model, dict(twins), adapter, save_embedding_layers=_needs_embeddings(model)
    )
    if "prompt_embeddings" in written and len([n for n in twins if "prompt_encoder." in n]) == 1:
        written["prompt_embeddings"] = twins[f"prompt_encoder.{adapter}.embedding.weight"]
    own = {id(twin): name for name, twin in twins.items()}
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    _adapters[model] = (adapter, shapes), {prefix + n: own[id(t)] for n, t in written.items()}
    return _adapters[model][1]


def _needs_embeddings(model: Any) -> bool:
    """If they are trained or resized. PEFT's own way to tell would ask the Hub."""
    with suppress(AttributeError, OSError, ValueError, NotImplementedError):
        if (
            type(layer := model.get_input_embeddings()) is nn.Embedding
            and layer.weight.requires_grad
        ):
            return True
        name = (
            model.peft_config[active_adapter(model)].base_model_name_or_path or model.name_or_path
        )
        if name:
            original = type(model.config).get_config_dict(name, local_files_only=True)[0]
            return bool(original.get("vocab_size", size := model.config.vocab_size) != size)
    return False


def base_weights(tree: Tree) -> set[str]:
    """An adapted model's frozen parameters, and the scales that are saved below them."""
    frozen = {name for name, parameter in tree.parameters.items() if not parameter.requires_grad}
    adapters = getattr(tree.root, "peft_config", {}).keys()
    frozen = {name for name in frozen if adapters.isdisjoint(name.split("."))}
    names = map(tree.to_name, tree.root.state_dict())
    return {n for n in names if any(n[:end] in frozen for end in _ends(n))}


def _ends(name: str) -> list[int]:
    return [at for at, character in enumerate(f"{name}.") if character == "."]
