"""The GPU benchmark's models and data. models.hpp has the MLP and the GPT in LibTorch, random numbers included."""

import argparse
import itertools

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
        self.tokens = nn.Embedding(work.classes, work.width)
        self.positions = nn.Embedding(work.length, work.width)
        self.norm = nn.LayerNorm(work.width)
        self.blocks = nn.Sequential(*(Block(work.width) for _ in range(work.layers)))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(x) + self.positions.weight)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), y.flatten())


class LlamaBlock(nn.Module):
    """RMSNorm, rotary positions, four query heads to a key head, and SwiGLU (Touvron et al., 2023)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        key_width, inner_width = width // 4, width * 11 // 4
        self.attention_norm = nn.RMSNorm(width, eps=1e-5)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, key_width, bias=False)
        self.value = nn.Linear(width, key_width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-5)
        self.gate = nn.Linear(width, inner_width, bias=False)
        self.expand = nn.Linear(width, inner_width, bias=False)
        self.shrink = nn.Linear(inner_width, width, bias=False)

    @staticmethod
    def rotate(heads: Tensor, angles: Tensor) -> Tensor:
        first, second = heads.chunk(2, dim=-1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        projections = (self.query, self.key, self.value)
        q, k, v = (each(normed).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for each in projections)
        q, k = self.rotate(q, angles), self.rotate(k, angles)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.shrink(functional.silu(self.gate(normed)) * self.expand(normed))


class Llama(nn.Module):
    def __init__(self, work: argparse.Namespace) -> None:
        super().__init__()
        self.tokens = nn.Embedding(work.classes, work.width)
        self.blocks = nn.ModuleList(LlamaBlock(work.width) for _ in range(work.layers))
        self.norm = nn.RMSNorm(work.width, eps=1e-5)
        self.head = nn.Linear(work.width, work.classes, bias=False)
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH), persistent=False)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        angles = torch.arange(x.size(1), device=x.device).unsqueeze(1) * self.frequencies
        hidden = self.tokens(x)
        for block in self.blocks:
            hidden = block(hidden, angles)
        return functional.cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), y.flatten())


def normed_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        widens = outputs != inputs
        self.first = normed_convolution(inputs, outputs, 3, stride=2 if widens else 1)
        self.second = normed_convolution(outputs, outputs, 3)
        self.shortcut = normed_convolution(inputs, outputs, 1, stride=2) if widens else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """With 8 blocks and a width of 64 it is ResNet-18 (He et al., 2016). Every second block doubles the width."""

    def __init__(self, work: argparse.Namespace) -> None:
        super().__init__()
        widths = [work.width, *(work.width << block // 2 for block in range(work.layers))]
        self.stem = nn.Sequential(normed_convolution(3, work.width, 7, stride=2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.blocks = nn.Sequential(*(ResidualBlock(*pair) for pair in itertools.pairwise(widths)))
        self.head = nn.Linear(widths[-1], work.classes)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(self.blocks(self.stem(x)).mean((2, 3))), y)


MODELS: dict[str, type[nn.Module]] = {"mlp": Mlp, "gpt": Gpt, "llama": Llama, "resnet": ResNet}


def make_model(work: argparse.Namespace) -> nn.Module:
    """Its forward is its loss."""
    model = MODELS[work.model](work)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.detach().normal_(0, 0.06 if work.model == "mlp" else 0.02)
        if name.endswith("bias"):
            weight.detach().zero_()
    return model.to(work.device)


def make_batches(work: argparse.Namespace) -> list[tuple[Tensor, Tensor]]:
    """Four, which take turns."""

    def draw() -> tuple[Tensor, Tensor]:
        if work.model == "mlp":
            return torch.randn(work.batch, work.width), torch.randn(work.batch, work.width)
        if work.model == "resnet":
            return torch.randn(work.batch, 3, work.length, work.length), torch.randint(work.classes, (work.batch,))
        shape = (work.batch, work.length)
        return torch.randint(work.classes, shape), torch.randint(work.classes, shape)

    torch.manual_seed(1)
    return [(x.to(work.device), y.to(work.device)) for x, y in (draw() for _ in range(4))]
