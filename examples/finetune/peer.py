"""The finetune program's job under TRL: peer.py MODEL DATA.jsonl SETTINGS, with those of SFTConfig as JSON."""

import json
import os
import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Log(TrainerCallback):
    """Prints a line for each step, as the finetune program logs one."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            print(json.dumps({"step": state.global_step, "loss": logs["loss"]}), flush=True)


def main() -> None:
    model, data, settings = sys.argv[1:]
    if "STORE" in os.environ:  # A file, since a TCPStore would listen on every interface.
        ranks = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        torch.distributed.init_process_group("gloo", init_method=os.environ["STORE"], **ranks)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        config = SFTConfig(output_dir=folder, use_cpu=True, **quiet, **json.loads(settings))
        SFTTrainer(model, config, train_dataset=Dataset.from_json(data, cache_dir=folder), callbacks=[Log()]).train()


if __name__ == "__main__":
    main()
