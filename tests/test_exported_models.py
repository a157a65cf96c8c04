"""Published models, exported and trained on two ranks, against the same job in PyTorch. test_finetune.py has a third.

The test runs this file as a script, under a Python that has the models' packages, to export the model and train it.
"""

import copy
import subprocess
import sys
import warnings
from pathlib import Path

import exported_model
import pytest
import torch
from exported_packages import python_with

ROOT = Path(__file__).resolve().parent.parent


@pytest.mark.download
@pytest.mark.parametrize(("job", "packages"), [("lora", ["transformers", "peft"]), ("resnet18", ["timm"])])
def test_exported_published_model_trains_as_in_pytorch(job, packages, run, build, tmp_path):
    print(run(python_with(*packages), __file__, job, tmp_path, build / "tests/exported", ranks=2, timeout=1800).stdout)


@pytest.mark.download
def test_gpt2_fine_tunes_on_four_ranks_that_never_hold_its_state(run, tmp_path):
    weight_bytes = int(run(python_with("transformers", "peft"), __file__, "gpt2", tmp_path, timeout=1800).stdout)
    (plain, _, _), (pieces, _, peak) = (
        exported_model.losses_and_memory(
            run("tests/exported", "train", tmp_path, 5e-5, 1e-4, policy, ranks=4, timeout=900).stdout
        )
        for policy in ("SyncEvery", "FullySharded")
    )
    print(f"The losses are {pieces}, for {plain}. A rank peaks at {peak >> 20} MiB, for {4 * weight_bytes >> 20}.")
    assert len(plain) == 5 and plain[-1] < plain[0]
    assert pieces == pytest.approx(plain, abs=1e-4)
    assert peak < 4 * weight_bytes


def export_gpt2(folder):
    """Returns the bytes of its weights. Each step has the same four batches, with dropout."""
    import transformers
    from exporting import export

    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    rows = torch.tensor(tokenizer((ROOT / "docs/python.md").read_text(), verbose=False)["input_ids"]).unfold(0, 33, 33)
    batches = [[rows[i : i + 2, :-1].contiguous(), rows[i : i + 2, 1:].contiguous()] for i in range(0, 8, 2)] * 5
    export(model, (), folder / "model.lockstep", {"input_ids": batches[0][0], "use_cache": False}, dynamic=False)
    torch.save(batches, folder / "batches.pt")
    return sum(weight.nbytes for weight in model.parameters())


def lora():
    """distilgpt2 under a LoRA adapter, with dropout, a padding mask, and sequences of several lengths."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text = torch.tensor(tokenizer((ROOT / "docs/python.md").read_text(), verbose=False)["input_ids"])
    batches = []
    for i, size in enumerate([4] * 38 + [3, 1]):  # Twenty steps on two ranks, the last of them short.
        rows = text[i * 40 :].unfold(0, 7 + i % 3, 10)[:size]
        mask = torch.ones(size, rows.size(1) - 1, dtype=torch.long)
        mask[-1, 4:] = 0
        batches.append([rows[:, :-1].contiguous(), mask, rows[:, 1:].contiguous()])

    def arguments(tokens, mask):
        return (), {"input_ids": tokens, "attention_mask": mask, "use_cache": False}

    return model, batches, arguments, (1e-4, 1e-4)


def import_timm():
    try:
        import timm
    except RuntimeError:
        # timm imports torchvision, whose wheel on PyPI cannot load its operators into a PyTorch without CUDA, and then
        # misses two of them. No model here calls them, so their names are enough.
        for name in [name for name in sys.modules if name.startswith(("torchvision", "timm"))]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        import timm
    return timm


def resnet18():
    """A new head at a high rate, on a body at a low one.

    The body's rate decides whether the job can be compared at all. Rounding tips a few ReLUs, and Adam magnifies the
    changed gradients. At 1e-4, PyTorch's losses part from its own by more than 1e-3 if the weights start one rounding
    apart. At 1e-5 they part by 3e-5, while a body that did not train would move them by 4e-2.
    """
    model = import_timm().create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    classes = [torch.randint(10, (size,)) for size in [8] * 38 + [6, 3]]
    patterns = torch.randn(10, 3, 64, 64)
    batches = [[patterns[each] + 0.3 * torch.randn(len(each), 3, 64, 64), each] for each in classes]
    return model, batches, lambda images: ((images,), {}), (1e-5, 1e-2)


def main(job, folder, program):
    sys.path.insert(0, str(ROOT / "include/lockstep"))
    import lockstep_export

    warnings.filterwarnings("error", "lockstep")
    torch.manual_seed(0)
    model, batches, arguments, rates = {"lora": lora, "resnet18": resnet18}[job]()
    model.train()  # A published model comes in eval mode, and an adapter around it in train mode.
    args, kwargs = arguments(*batches[0][:-1])
    lockstep_export.export(model, args, folder / "model.lockstep", kwargs, thaw=False)
    torch.save(batches, folder / "batches.pt")
    command = [program, "train", folder, *map(str, rates)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    ours = exported_model.losses_and_memory(printed)[0]

    def forward(net, *inputs):
        args, kwargs = arguments(*inputs)
        output = net(*args, **kwargs)
        return getattr(output, "logits", output)

    trained = copy.deepcopy(model)
    theirs = exported_model.train_as_two_ranks(model, batches, lambda *inputs: forward(model, *inputs), *rates)
    difference = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(f"The loss goes from {ours[0]:.3f} to {ours[-1]:.3f}, and is at most {difference:.1e} from PyTorch's.")
    assert len(ours) == 20
    assert ours == pytest.approx(theirs, abs=1e-3)
    if job == "resnet18":  # An adapter starts at zero, and needs far more steps to learn.
        assert sum(ours[-5:]) < 0.6 * sum(ours[:5])

    trained.load_state_dict(torch.load(folder / "trained.pt", weights_only=True))
    inputs = batches[0][:-1]
    torch.testing.assert_close(forward(trained.eval(), *inputs), forward(model.eval(), *inputs), atol=1e-2, rtol=1e-3)


if __name__ == "__main__":
    if sys.argv[1] == "gpt2":
        print(export_gpt2(Path(sys.argv[2])))
    else:
        main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
