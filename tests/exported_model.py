"""One small model with everything that is awkward to export."""

import re

import torch
from torch import nn


class ReverseGradient(torch.autograd.Function):
    """Its backward is not its forward's derivative, so an exporter that looked only at the forward would be wrong."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.positions = nn.Parameter(torch.randn(8, 6))
        self.body = nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.25))
        self.frozen = nn.Linear(3, 6).requires_grad_(False)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.side = nn.Parameter(torch.randn(6))
        self.unused = nn.Parameter(torch.randn(2))
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("offset", torch.arange(6) / 6, persistent=False)

    def forward(self, tokens, *, features, scale):
        x = self.embedding(tokens) + self.positions[: tokens.size(1)] + self.frozen(features)[:, None] + self.offset
        # Backward reads this buffer, and by then a second call may have changed it.
        x = self.body(x.flatten(0, 1) * self.gain).view_as(x)
        if self.training:
            self.gain = self.gain * 0.99
        logits = self.head(x) * scale
        return {"logits": logits, "side": torch.tanh(ReverseGradient.apply(x) * self.side), "best": logits.argmax(-1)}


def model():
    torch.manual_seed(0)
    return Awkward()


def batch(rows, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(11, (rows, length), generator=generator), torch.randn(rows, 3, generator=generator)


def train_as_two_ranks(model, batches, forward, rate, head_rate):
    """The job of `exported train` in plain PyTorch. Each rank has its own generator, and rank 0's buffers are kept."""
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW([{"params": weights[:-2]}, {"params": weights[-2:], "lr": head_rate}], lr=rate)
    generators = [torch.manual_seed(rank).get_state() for rank in range(2)]
    losses = []
    model.train()
    for step in zip(batches[0::2], batches[1::2], strict=True):
        count = sum(batch[-1].numel() for batch in step)
        optimizer.zero_grad()
        losses.append(0.0)
        for rank, (*inputs, classes) in enumerate(step):
            if rank == 1:
                kept = {name: buffer.clone() for name, buffer in model.named_buffers()}
            torch.set_rng_state(generators[rank])
            logits = forward(*inputs).flatten(0, -2)
            generators[rank] = torch.get_rng_state()
            loss = nn.functional.cross_entropy(logits, classes.flatten(), reduction="sum") / count
            loss.backward()
            losses[-1] += loss.item()
        for name, buffer in model.named_buffers():
            buffer.copy_(kept[name])
        optimizer.step()
    return losses


def losses_and_memory(printed):
    """From the output of `exported train`. The memory is a rank's at its start, and the most that any has had."""
    losses = [float(loss) for loss in re.findall(r"^loss (\S+)$", printed, re.MULTILINE)]
    return losses, *map(int, re.search(r"memory from (\d+) to (\d+)", printed).groups())
