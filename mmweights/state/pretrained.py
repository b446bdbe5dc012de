"""What transformers and PEFT need beside a model's weights: configs, and an adapter's names.

Neither library is imported here. If the program has not imported one, it has none of its models.
"""

import copy
import json
import sys
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from mmweights.errors import warn
from mmweights.format.records import Pretrained
from mmweights.format.safetensors import ADAPTER_CONFIG, MODEL_CONFIG
from mmweights.state.names import Tree


class _KnownAdapter(NamedTuple):
    """The names that PEFT gave, which hold for as long as the adapter and the shapes stay."""

    adapter: str
    shapes: dict[str, torch.Size]
    names: dict[str, str]


_known_adapters: WeakKeyDictionary[nn.Module, _KnownAdapter] = WeakKeyDictionary()


def is_adapted(model: Any) -> bool:
    """Return whether a model has an adapter of PEFT's."""
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def is_transformers(model: Any) -> bool:
    """Return whether a model is one of the transformers library's."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def describe(tree: Tree) -> Pretrained | None:
    """Return what makes a model folder of a model's weights.

    There is nothing for a model of neither library, or for one whose config cannot be written.
    """
    try:
        if is_adapted(tree.root):
            return Pretrained(_adapter_configs(tree.root), _adapter_names(tree))
        if is_transformers(tree.root):
            return Pretrained(_model_configs(tree.root))
    except (TypeError, ValueError):  # The config holds a value that its own library cannot write.
        pass
    except Exception as error:
        warn(f"The model's config is not saved, so `convert --pretrained` will lack it: {error!r}")
    return None


def base_weights(tree: Tree) -> set[str]:
    """Return the names of an adapted model's frozen parameters, and of the scales below them."""
    adapters = getattr(tree.root, "peft_config", {}).keys()
    frozen = {
        name
        for name, parameter in tree.parameters.items()
        if not parameter.requires_grad and adapters.isdisjoint(name.split("."))
    }
    names = map(tree.to_name, tree.root.state_dict())
    return {name for name in names if not frozen.isdisjoint(_prefixes(name))}


def _prefixes(name: str) -> Iterable[str]:
    """Return "a", "a.b" and "a.b.c" for the name "a.b.c"."""
    return accumulate(name.split("."), lambda prefix, part: f"{prefix}.{part}")


# Configs


def _model_configs(model: Any) -> dict[str, str]:
    """Return the text of each config that `save_pretrained` would write, by file name."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {MODEL_CONFIG: config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def _adapter_configs(model: Any) -> dict[str, str]:
    """Return the same for the active adapter of a PEFT model."""
    config = copy.deepcopy(model.peft_config[_active_adapter(model)])
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    config.inference_mode = True
    if not config.base_model_name_or_path:
        config.base_model_name_or_path = getattr(base, "name_or_path", "") or None
    fields = config.to_dict()
    if config.task_type is None:  # AutoPeftModel finds the class by this.
        fields["auto_mapping"] = {
            "base_model_class": type(base).__name__,
            "parent_library": type(base).__module__,
        }
    return {ADAPTER_CONFIG: json.dumps(fields, indent=2, sort_keys=True, default=sorted)}


# Names


def tensors_of(tree: Tree) -> dict[str, Tensor]:
    """Return the tensors in a model's state_dict that have a shape, by name."""
    return {
        tree.to_name(key): value
        for key, value in tree.root.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def stand_ins_for(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a tensor with no values for each, to see what a library's saving code does with it."""
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in tensors.items()
    }


def as_peft_writes(
    model: Any, stand_ins: Mapping[str, Tensor], in_file: Container[str] | None = None
) -> dict[str, Tensor]:
    """Return the stand-ins that go into the active adapter's file, under PEFT's names for them.

    For a load, `in_file` has the file's names. They say whether it has the embeddings.
    """
    peft = sys.modules["peft"]
    adapter = _active_adapter(model)
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    state_dict = partial(peft.get_peft_model_state_dict, model, adapter_name=adapter)
    with_embeddings = in_file is None and _needs_embeddings(model)
    written = state_dict(state_dict=dict(stand_ins), save_embedding_layers=with_embeddings)
    if in_file is not None:
        if hasattr(model, "get_input_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                optional = state_dict(state_dict=dict(stand_ins), save_embedding_layers=True)
                written |= {name: t for name, t in optional.items() if prefix + name in in_file}
        # With save_embedding_layers, a trained copy of an embedding is written a second time.
        marker = f".modules_to_save.{adapter}."
        for name, tensor in stand_ins.items():
            if marker in name:
                written[name.replace(marker, ".modules_to_save.")] = tensor
    if "prompt_embeddings" in written:  # PEFT has worked these out from the live model.
        written["prompt_embeddings"] = stand_ins[f"prompt_encoder.{adapter}.embedding.weight"]
    return {prefix + name: tensor for name, tensor in written.items()}


def in_prompt_encoder(model: Any, names: Iterable[str]) -> list[str]:
    """Return those of some weights that belong to the active adapter's prompt encoder, sorted."""
    prefix = f"prompt_encoder.{_active_adapter(model)}."
    return sorted(name for name in names if name.startswith(prefix))


def _active_adapter(model: Any) -> Any:
    # This is a property of PEFT's models, and a method of transformers' models.
    active = getattr(model, "active_adapters", ["default"])
    names = active() if callable(active) else active
    return names[0]


def _adapter_names(tree: Tree) -> dict[str, str]:
    """Return the model's name for each weight of an adapter's file, by PEFT's name."""
    model = tree.root
    adapter = _active_adapter(model)
    tensors = tensors_of(tree)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    known = _known_adapters.get(model)
    if known and known.adapter == adapter and known.shapes == shapes:
        return known.names
    stand_ins = stand_ins_for(tensors)
    name_by_id = {id(tensor): name for name, tensor in stand_ins.items()}
    written = as_peft_writes(model, stand_ins)
    names = {peft_name: name_by_id[id(tensor)] for peft_name, tensor in written.items()}
    if in_prompt_encoder(model, tensors.keys() - names.values()):
        raise ValueError(
            "its file holds the prompts that an encoder makes, and those are no weight"
        )
    _known_adapters[model] = _KnownAdapter(adapter, shapes, names)
    return names


def _needs_embeddings(model: Any) -> bool:
    """Return whether the embeddings are trained or resized. PEFT's own test would ask the Hub."""
    with suppress(AttributeError, OSError, ValueError, NotImplementedError):
        layer = model.get_input_embeddings()
        is_trained = type(layer) is nn.Embedding and layer.weight.requires_grad
        return is_trained or _has_resized_vocabulary(model)
    return False


def _has_resized_vocabulary(model: Any) -> bool:
    """Return whether the vocabulary's size differs from that in the base model's own folder."""
    base = model.peft_config[_active_adapter(model)].base_model_name_or_path or model.name_or_path
    if not base:
        return False
    original, _ = type(model.config).get_config_dict(base, local_files_only=True)
    size = model.config.vocab_size
    return bool(original.get("vocab_size", size) != size)
