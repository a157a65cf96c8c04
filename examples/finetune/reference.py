"""The finetune program's job in PyTorch and transformers, on one process and with dropout off."""

import argparse
import itertools
from pathlib import Path

import torch
from prepare import MODEL
from transformers import AutoModelForCausalLM

ROWS_IN_A_STEP = 8  # Two ranks, each with two batches of two.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that prepare.py has filled")
    parser.add_argument("steps", type=int, nargs="?", default=20)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    batches = itertools.cycle(torch.load(args.folder / "tokens.pt").split(ROWS_IN_A_STEP))
    for step, rows in enumerate(itertools.islice(batches, args.steps), start=1):
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        print(f"step {step} loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
