"""The GPU benchmark's models and data in PyTorch. models.hpp is the same in LibTorch, random numbers included."""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64


class Mlp(nn.Module):
    def __init__(self, work: argparse.Namespace) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(work.width, work.width) for _ in range(work.layers))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x).relu()
        return functional.mse_loss(x, y)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width)
        self.shrink = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.shrink(functional.gelu(self.expand(self.mlp_norm(x))))


class Gpt(nn.Module):
    def __init__(self, work: argparse.Namespace) -> None:
        super().__init__()
        self.tokens = nn.Embedding(work.vocabulary, work.width)
        self.positions = nn.Embedding(work.context, work.width)
        self.norm = nn.LayerNorm(work.width)
        self.blocks = nn.Sequential(*(Block(work.width) for _ in range(work.layers)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(x) + self.positions.weight)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


def make_model(work: argparse.Namespace) -> nn.Module:
    """Its forward is its loss. Without a vocabulary it is an MLP, and otherwise a GPT."""
    model = Gpt(work) if work.vocabulary else Mlp(work)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.detach().normal_(0, 0.02 if work.vocabulary else 0.06)
        if name.endswith("bias"):
            weight.detach().zero_()
    return model.to(work.device)


def make_batches(work: argparse.Namespace) -> list[tuple[Tensor, Tensor]]:
    """Four, which take turns."""

    def draw() -> Tensor:
        if not work.vocabulary:
            return torch.randn(work.batch, work.width).to(work.device)
        return torch.randint(work.vocabulary, (work.batch, work.context)).to(work.device)

    torch.manual_seed(1)
    return [(draw(), draw()) for _ in range(4)]
