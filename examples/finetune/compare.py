"""Times an epoch of the finetune program beside TRL's SFTTrainer, on two ranks of one thread.

The data are a text's paragraphs, each as the answer to the one before it. It needs the packages of
lockstep-export[finetune], and trl.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(ROOT / "include/lockstep"),
}
TUNED = {"gradient_checkpointing": False, "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
GROUPED = TUNED | {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": 10}
PEERS: dict[str, dict[str, Any]] = {
    "TRL's defaults": {},
    "TRL, grouped": GROUPED,
    "TRL, grouped, float32": GROUPED | {"bf16": False},
    "TRL, packed": TUNED | {"packing": True, "max_length": 512, "per_device_train_batch_size": 2},
}
OURS = {"lockstep": [], "lockstep, packed": ["--pack", "512"]}
Command = list[str | Path]


def cut_model(layers: int, folder: Path) -> None:
    AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=layers, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def write_chats(text: str, rows: int, path: Path) -> None:
    paragraphs = (each for each in text.split("\n\n") if 0 < len(each) < 700)
    with path.open("w") as file:
        for prompt, answer in itertools.islice(itertools.pairwise(paragraphs), rows):
            turns = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": answer}]
            print(json.dumps({"prompt": turns[0], "completion": turns[1]}), file=file)


def steps_of(commands: list[tuple[Command, dict[str, str]]]) -> list[tuple[float, dict[str, Any]]]:
    """Runs the commands together, and returns each step that the first logs, with the seconds since the start."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as errors:
        processes = [
            subprocess.Popen(command, env=ENVIRONMENT | more, stdout=subprocess.PIPE, stderr=errors, text=True)
            for command, more in commands
        ]
        lines = (line for line in processes[0].stdout or () if line.startswith('{"step"') and '"evaluate"' not in line)
        steps = [(time.monotonic() - start, json.loads(line)) for line in lines]
        if {process.wait() for process in processes} != {0}:
            errors.seek(0)
            sys.exit(errors.read())
    return steps


def peer(model: Path, data: Path, settings: dict[str, object]) -> list[tuple[Command, dict[str, str]]]:
    store = Path(tempfile.mkdtemp(dir=data.parent)) / "store"
    job = {"STORE": store.as_uri(), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    command: Command = [sys.executable, HERE / "peer.py", model, data, json.dumps(settings | {"num_train_epochs": 1})]
    return [(command, job | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]


def ours(program: Path, job: Path, flags: list[str]) -> list[tuple[Command, dict[str, str]]]:
    output = Path(tempfile.mkdtemp(dir=job))
    (output / "log.jsonl").symlink_to("/dev/stdout")
    return [([program, job, output, "--epochs", "1", *flags], {"LOCKSTEP_RANKS": "2"})]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--layers", type=int, default=2, help="of the model's 30 (default 2)")
    parser.add_argument("--rows", type=int, default=160, help="(default 160)")
    parser.add_argument("--rounds", type=int, default=1, help="(default 1)")
    parser.add_argument("--program", type=Path, default=ROOT / "build/examples/finetune")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, data, held_out, job = (Path(folder) / name for name in ("model", "data.jsonl", "eval.jsonl", "job"))
        cut_model(args.layers, model)
        write_chats(args.text.read_text(), args.rows, data)
        write_chats(args.text.read_text(), 2, held_out)
        start = time.monotonic()
        prepare: Command = [sys.executable, "-m", "lockstep_export.prepare", model, data, job, "--eval", held_out]
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        subprocess.run([*prepare, "--bf16"], env=ENVIRONMENT | cache, check=True)  # TRL's default is bfloat16 too.
        print(f"lockstep-prepare took {time.monotonic() - start:.0f} s\n")
        with safe_open(job / "train.safetensors", "pt") as file:
            tokens = file.get_slice("input_ids").get_shape()[0]

        runs: dict[str, list[list[tuple[float, dict[str, Any]]]]] = {name: [] for name in [*OURS, *PEERS]}
        for _, name in itertools.product(range(args.rounds), runs):
            job_of_name = ours(args.program, job, OURS[name]) if name in OURS else peer(model, data, PEERS[name])
            runs[name].append(steps_of(job_of_name))
            print(f"{name}: {runs[name][-1][-1][0]:.0f} s", file=sys.stderr, flush=True)

    print("| | steps | tokens a second | seconds to the first step's end | padding |\n|---|--:|--:|--:|--:|")
    for name, rounds in runs.items():
        # The first step warms up. It is left out, with an average step's share of the tokens.
        speed = statistics.median(tokens * (1 - 1 / len(run)) / (run[-1][0] - run[0][0]) for run in rounds)
        first = statistics.median(run[0][0] for run in rounds)
        padding = f"{statistics.mean(step['metrics']['padding'] for _, step in rounds[0]):.1%}" if name in OURS else ""
        print(f"| {name} | {len(rounds[0])} | {speed:,.0f} | {first:.1f} | {padding} |")


if __name__ == "__main__":
    main()
