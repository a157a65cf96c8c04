"""Fetches distilgpt2 and tokenises a text, into a folder for the finetune program."""

import argparse
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoTokenizer

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--context", type=int, default=32, help="tokens in a sequence, up to 1024 (default 32)")
    args = parser.parse_args()
    if not 1 <= args.context <= 1024:
        parser.error("--context must be from 1 to 1024")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) <= args.context:
        parser.error(f"{args.text} has {len(tokens)} tokens, and needs more than --context, {args.context}")
    # A row has one token more than the context, as the target of its last position.
    rows = tokens.unfold(0, args.context + 1, args.context)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    # With the weights that finetune adds, `tuned` is a model folder for from_pretrained.
    tokenizer.save_pretrained(args.folder / "tuned")
    AutoConfig.from_pretrained(MODEL).save_pretrained(args.folder / "tuned")
    shutil.copyfile(hf_hub_download(MODEL, "model.safetensors"), args.folder / "distilgpt2.safetensors")
    torch.save(rows, args.folder / "tokens.pt")
    print(f"{len(rows)} sequences of {args.context} tokens in {args.folder}")


if __name__ == "__main__":
    main()
