"""Fetches and exports distilgpt2, and tokenises a text, into a folder for the finetune program."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "include/lockstep"))
import lockstep_export

MODEL = "distilbert/distilgpt2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--context", type=int, default=32, help="tokens in a sequence, up to 1024 (default 32)")
    parser.add_argument("--dropout", type=float, default=0.1, help="the rate of dropout (default 0.1)")
    parser.add_argument("--device", default="cpu", help="where finetune will run: cpu (the default) or cuda")
    args = parser.parse_args()
    if not 0 <= args.dropout < 1:
        parser.error("--dropout must be at least 0 and below 1")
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
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), args.dropout)
    model = AutoModelForCausalLM.from_pretrained(MODEL, **rates).to(args.device)
    model.config.save_pretrained(args.folder / "tuned")

    example = torch.zeros(2, args.context, dtype=torch.long, device=args.device)
    lockstep_export.export(model, (example,), args.folder / "distilgpt2.lockstep", {"use_cache": False})
    torch.save(torch.tensor(args.dropout, dtype=torch.float64), args.folder / "dropout.pt")
    torch.save(rows, args.folder / "tokens.pt")
    print(f"{len(rows)} sequences of {args.context} tokens in {args.folder}")


if __name__ == "__main__":
    main()
