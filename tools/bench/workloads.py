"""The training states that are saved, and the proof that one came back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from machine import MIB

GPT2_MIB = 1424
MEDIUM_MIB = 4061
MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Workload:
    kind: str  # gpt, medium, lora, sharded, transposed or small
    mib: float
    device: str = "cpu"


class GPT(nn.Module):
    """The tensors and tie of GPT-2 or GPT-2 medium, made as wide as fills `mib` with AdamW."""

    def __init__(self, mib: float, medium: bool = False) -> None:
        super().__init__()
        # Medium's vocabulary is padded to a multiple of 64, as is usual for speed on a GPU.
        depth, heads, words, full = (
            (24, 16, 50304, MEDIUM_MIB) if medium else (12, 12, 50257, GPT2_MIB)
        )
        width = heads * max(1, round(64 * math.sqrt(mib / full)))
        self.embed = nn.Embedding(words * width // (64 * heads), width)
        self.position = nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 4 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, self.embed.num_embeddings, bias=False)

    def forward(self, tokens: torch.Tensor) -> Any:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.embed(tokens) + self.position.weight[:length]
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(self.norm(hidden))


def build_model(work: Workload) -> nn.Module:
    if work.kind == "small":  # 1 KiB each
        count = round(work.mib * 1024)
        return nn.ParameterList(torch.empty(256, device=work.device) for _ in range(count))
    if work.kind == "transposed":
        side = math.isqrt(int(work.mib * MIB) // 8)
        return nn.ParameterList([torch.empty(side, 2 * side, device=work.device).T])
    with torch.device("meta"):
        mib = work.mib * (3 if work.kind == "lora" else 1)  # Frozen weights have no moments.
        model = GPT(mib, medium=work.kind == "medium")
        if work.kind == "lora":
            width = model.requires_grad_(False).embed.embedding_dim
            for block in model.blocks:  # Rank 8 on the attention's input projection.
                block.lora = nn.ParameterList([torch.empty(8, width), torch.empty(3 * width, 8)])
    model.to_empty(device=work.device)
    model.head.weight = model.embed.weight
    if work.kind == "sharded":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(work.device, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    return model


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, in memory order."""
    part: torch.Tensor = getattr(tensor.detach(), "to_local", tensor.detach)()
    return (part if part.is_contiguous() else part.T).view(-1)


class State:
    """A model and its optimizer, as they stand between two training steps."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.model = build_model(work)
        self.trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.opt = self.new_optimizer()
        if self.opt:
            for p in self.trainable:
                moments = {key: torch.empty_like(p) for key in MOMENTS}
                self.opt.state[p] = {"step": torch.zeros((), device=work.device), **moments}
        # Drawing every number takes longer than a save. Noise that repeats after 4 MB is still
        # incompressible for a filesystem, and its odd length shows up a misplaced window.
        noise = torch.rand(1_000_003, device=work.device) * 0.02 + 0.001
        for i, tensor in enumerate(self.tensors()):
            for part in tensor.split(len(noise) - i):
                part.copy_(noise[i : i + len(part)])
        if self.opt:
            for state in self.opt.state.values():
                state["step"].fill_(100)  # Not sharded, so it has to agree across ranks.

    def new_optimizer(self) -> torch.optim.Optimizer | None:
        if self.work.kind in ("small", "transposed"):
            return None
        return torch.optim.AdamW(self.trainable, lr=1e-4, fused=True)

    def optimizer_tensors(self) -> list[torch.Tensor]:
        states = [self.opt.state.get(p, {}) for p in self.trainable] if self.opt else []
        return [local(state[key]) for state in states for key in sorted(state)]

    def tensors(self) -> list[torch.Tensor]:
        return [*map(local, self.model.parameters()), *self.optimizer_tensors()]

    def trained_tensors(self) -> list[torch.Tensor]:
        return [*map(local, self.trainable), *self.optimizer_tensors()]

    def change(self) -> None:
        """Change every element that a training step would, so that no save can be skipped."""
        for tensor in self.trained_tensors():
            tensor.add_(0.001)

    def forget(self) -> None:
        """Become a restarted job: a model with the wrong weights, and a fresh optimizer."""
        self.opt = self.new_optimizer()
        for tensor in self.tensors():
            tensor.zero_()

    def touch(self) -> None:
        """Write to each page of the optimizer's state, as the next step will.

        A lazy mapping pays here for the reading that it put off. The weights need no such pass:
        the load has to write them into the storage that they already have.
        """
        if self.work.device == "cpu":
            for tensor in self.optimizer_tensors():
                tensor[::1024].mul_(1)

    def fingerprint(self) -> str:
        """Covers every byte of the state, and where the weights live."""
        digest = xxhash.xxh3_128(
            str([local(p).data_ptr() for p in self.model.parameters()]).encode()
        )
        for tensor in self.tensors():
            digest.update(tensor.cpu().numpy().data)
        return digest.hexdigest()
