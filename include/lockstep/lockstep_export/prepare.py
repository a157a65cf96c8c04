"""Fills a folder for fine-tuning a causal language model of transformers on a JSONL file."""

import argparse
import functools
import itertools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .chats import IGNORED, Row, read_lines
from .dataset import write_dataset
from .errors import ExportError
from .exporter import export

_HELD_OUT = range(1, 10_000, 20)  # Of the lines, unless the evaluation has a file of its own.
_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin")


def write_data(tokenizer: Any, args: argparse.Namespace) -> None:
    def lines(path: Path) -> Iterator[list[Row]]:
        return read_lines(path, tokenizer, args.max_length, args.truncate)

    if args.eval:
        training, held_out = lines(args.data), lines(args.eval)
    else:
        training = (rows for i, rows in enumerate(lines(args.data)) if i not in _HELD_OUT)
        held_out = itertools.islice(lines(args.data), _HELD_OUT.start, _HELD_OUT.stop, _HELD_OUT.step)
    for name, part in (("train", training), ("eval", held_out)):
        if not (first := next(part, None)):
            raise ValueError(f"lockstep: no line is left for {name}; give two lines or more, or --eval with one")
        rows = itertools.chain(first, itertools.chain.from_iterable(part))
        print(f"{write_dataset(rows, args.folder / f'{name}.safetensors')} rows for {name}", flush=True)


def summed_loss(
    model: Any, input_ids: torch.Tensor, position_ids: torch.Tensor, targets: torch.Tensor, places: torch.Tensor
) -> torch.Tensor:
    """Only the tokens at `places`, which have a target, go through the output layer."""

    def select(_: Any, hidden: tuple[torch.Tensor]) -> torch.Tensor:
        return hidden[0].flatten(0, 1).index_select(0, places)[None]

    with model.get_output_embeddings().register_forward_pre_hook(select):
        logits = type(model).forward(model, input_ids=input_ids, position_ids=position_ids, use_cache=False).logits
    wanted = targets.flatten().index_select(0, places).long()
    return torch.nn.functional.cross_entropy(logits[0].float(), wanted, reduction="sum", ignore_index=IGNORED)


def check_packing(model: Any) -> None:
    """transformers keeps documents apart where the position ids restart, but not in every model."""
    tokens = torch.arange(1, 13, device=model.device).view(2, 6)
    positions = torch.arange(6, device=model.device).repeat(1, 2)
    with torch.no_grad():
        apart = model(input_ids=tokens, use_cache=False).logits
        packed = model(input_ids=tokens.view(1, 12), position_ids=positions, use_cache=False).logits
    if not (packed.view_as(apart) - apart).abs().max() <= 1e-4 * apart.abs().max():
        raise ExportError(f"lockstep: {type(model).__name__} does not keep packed documents apart by position ids")


def check_no_weights(folder: Path) -> None:
    if weights := next((each for each in folder.rglob("*") if each.suffix in _WEIGHTS), None):
        raise ValueError(
            f"lockstep: {folder} would be replaced, but holds the weights {weights.name}; move it away, or give "
            "another folder or --data-only"
        )


def write_model(tokenizer: Any, args: argparse.Namespace) -> None:
    """With the trained weights added, the subfolder `pretrained` is one that from_pretrained loads."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    check_packing(model)
    settings = [model.config, model.generation_config]
    if args.lora:
        import peft

        source = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
        lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        torch.manual_seed(0)
        peft.inject_adapter_in_model(lora, model)
        lora.base_model_name_or_path, lora.task_type = source, "CAUSAL_LM"
        settings = [lora]

    print("compiling the model, which takes minutes", flush=True)
    model.forward = functools.partial(summed_loss, model)
    tokens = torch.arange(1, 49, dtype=torch.int32, device=args.device).view(3, 16)
    positions = torch.arange(16, device=args.device).repeat(3, 1) % 10
    example = (tokens, positions, tokens + 1, torch.arange(2, 13, device=args.device))
    autocast = torch.bfloat16 if args.bf16 else None
    export(model, example, args.folder / "model.lockstep", autocast=autocast, thaw=False, fuse=args.fuse or None)
    shutil.rmtree(args.folder / "pretrained", ignore_errors=True)
    for each in (tokenizer, *settings):
        each.save_pretrained(args.folder / "pretrained")


def main() -> None:
    parser = argparse.ArgumentParser(prog="lockstep-prepare", description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("data", type=Path, help='lines with "messages", with "prompt" and "completion", or with "text"')
    parser.add_argument("folder", type=Path)
    parser.add_argument("--eval", type=Path, help="the lines to evaluate on (default: every 20th, up to 500)")
    parser.add_argument("--max-length", type=int, default=1024, help="the most tokens in a line (default 1024)")
    parser.add_argument("--truncate", action="store_true", help="cut a longer line, which is otherwise an error")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train LoRA on all linear layers")
    parser.add_argument("--bf16", action="store_true", help="compute in bfloat16, with weights in float32")
    parser.add_argument("--fuse", action="store_true", help="generate kernels on the CPU too, which compiles longer")
    parser.add_argument("--device", default="cpu", help="where it will train: cpu (the default) or cuda")
    parser.add_argument("--data-only", action="store_true", help="keep the model that the folder has")
    args = parser.parse_args()
    if args.max_length < 2 or args.lora < 0:
        parser.error("--max-length must be 2 or more, and --lora 0 or more")
    try:
        if not args.data_only:
            check_no_weights(args.folder / "pretrained")
        positions = getattr(AutoConfig.from_pretrained(args.model), "max_position_embeddings", args.max_length)
        if args.max_length > positions:
            raise ValueError(f"lockstep: the model takes a --max-length of {positions} at most")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        args.folder.mkdir(parents=True, exist_ok=True)
        write_data(tokenizer, args)
        if not args.data_only:
            write_model(tokenizer, args)
    except (OSError, ValueError, ExportError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
