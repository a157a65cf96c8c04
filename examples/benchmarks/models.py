"""The benchmark's models and data in PyTorch. models.hpp is the same in LibTorch, random numbers included."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

Batch = tuple[Tensor, Tensor]

POOL = 16
COMMON_STEPS = 2


class Model(nn.Module):
    """A model whose forward is its loss."""

    def random_batch(self, size: int) -> Batch:
        raise NotImplementedError


class Mlp(Model):
    def __init__(self, layers: int, width: int, residual: bool) -> None:
        super().__init__()
        self.width, self.residual = width, residual
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        for layer in self.layers:
            change = layer(x).relu()
            x = x.add(change, alpha=1 / len(self.layers)) if self.residual else change
        return functional.mse_loss(x, y)

    def random_batch(self, size: int) -> Batch:
        return torch.randn(size, self.width), torch.randn(size, self.width)


class Block(nn.Module):
    HEAD_WIDTH = 32

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.shrink = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, self.HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        q, k, v = heads.unbind()
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.shrink(functional.gelu(self.expand(self.mlp_norm(x))))


class Gpt(Model):
    BYTES = 256
    CONTEXT = 64

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(self.BYTES, width)
        self.positions = nn.Embedding(self.CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.blocks(self.bytes(x) + self.positions.weight[: x.size(1)])
        logits = functional.linear(self.norm(hidden), self.bytes.weight)
        return functional.cross_entropy(logits.flatten(0, 1), y.flatten())

    def random_batch(self, size: int) -> Batch:
        return torch.randint(self.BYTES, (size, self.CONTEXT)), torch.randint(self.BYTES, (size, self.CONTEXT))


class Cnn(Model):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *self.stage(1, 16),
            *self.stage(16, 32),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )
        self.to(memory_format=torch.channels_last)

    @staticmethod
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(self.layers(x), y)

    def random_batch(self, size: int) -> Batch:
        return torch.rand(size, 1, 28, 28), torch.randint(10, (size,))


def make_model(kind: str, layers: int, width: int) -> Model:
    model = Cnn() if kind == "cnn" else Gpt(layers, width) if kind == "gpt" else Mlp(layers, width, kind == "chain")
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            bound = math.sqrt(3 / weight[0].numel())
            weight.detach().uniform_(-bound, bound)
        elif name.endswith("bias"):
            weight.detach().zero_()
    return model


class Data:
    """A few batches, reused. The first steps' are common to all ranks, so that the floor can be checked too."""

    def __init__(self, model: Model, size: int, accumulate: int, rank: int, device: torch.device) -> None:
        def draw(seed: int, count: int) -> list[Batch]:
            torch.manual_seed(seed)
            return [(x.to(device), y.to(device)) for x, y in (model.random_batch(size) for _ in range(count))]

        self.common = draw(1, COMMON_STEPS * accumulate)
        self.own = draw(2 + rank, POOL)

    def __getitem__(self, index: int) -> Batch:
        return self.common[index] if index < len(self.common) else self.own[index % POOL]
