"""Tiny models of transformers, some of which rename, split or join their weights on disk."""

import torch
import transformers as hf

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SMALL, "vocab_size": 32, "intermediate_size": 24, "num_key_value_heads": 2}
MODELS = {
    "tied": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "Mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=3)),
    "Qwen3-MoE": lambda: hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**TEXT, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=8)
    ),
    "GPT-NeoX": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT)),
    "ViT": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**SMALL, intermediate_size=8, image_size=32)
    ),
    "joined": lambda: hf.NomicBertModel(hf.NomicBertConfig(**TEXT)),
}


def seeded(seed, make):
    torch.manual_seed(seed)
    return make()
