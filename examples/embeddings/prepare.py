"""Fills a folder for the embeddings program, from a JSONL file whose lines have an "anchor" and its "positive"."""

import argparse
import functools
from pathlib import Path
from typing import Any

import datasets
import lockstep_export
import torch
from transformers import AutoModel, AutoTokenizer


def embed(model: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The mean of a sentence's hidden states, scaled to a length of 1."""
    hidden = type(model).forward(model, input_ids=tokens, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cpu", help="where it will train: cpu (the default) or cuda")
    args = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModel.from_pretrained(args.model).to(args.device)
    for part in (tokenizer, model.config):
        part.save_pretrained(args.folder / "tuned")

    parts = datasets.Dataset.from_json(str(args.pairs)).train_test_split(0.1, seed=0)
    for name, pairs in parts.items():
        rows = (
            {side: tokenizer.encode(pair[side], truncation=True) for side in ("anchor", "positive")} for pair in pairs
        )
        lockstep_export.write_dataset(rows, args.folder / f"{name}.safetensors")

    model.forward = functools.partial(embed, model)
    tokens = torch.arange(1000, 1036, device=args.device).view(3, 12)
    lockstep_export.export(model, (tokens, tokens % 12 < 9), args.folder / "model.lockstep")


if __name__ == "__main__":
    main()
