"""The fine-tuning and the embeddings example against their peers, on published models that are cut to two layers."""

import json
import re
from pathlib import Path

import pytest
from exported_packages import python_with

pytestmark = pytest.mark.download
ROOT = Path(__file__).resolve().parent.parent
TEXT = ROOT / "docs/fit.md"

CUT = """
import sys, compare, pathlib
folder = pathlib.Path(sys.argv[1])
compare.cut_model(2, folder / "model")
compare.write_chats(pathlib.Path(sys.argv[2]).read_text(), 24, folder / "data.jsonl")
"""
LOSS_IN_TRANSFORMERS = """
import json, sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
total = count = 0
for line in map(json.loads, open(sys.argv[2])):
    tokens = tokenizer.apply_chat_template(line["prompt"] + line["completion"], return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[0, : len(tokenizer.apply_chat_template(line["prompt"], add_generation_prompt=True).input_ids)] = -100
    total += model(tokens, labels=labels).loss.item() * (labels != -100).sum().item()
    count += (labels != -100).sum().item()
print(total / count)
"""
LOSS_IN_SENTENCE_TRANSFORMERS = """
import sys, datasets, sentence_transformers, torch
pairs = datasets.Dataset.from_json(sys.argv[2]).train_test_split(0.1, seed=0)["test"][:32]
model = sentence_transformers.SentenceTransformer(sys.argv[1])
anchors, positives = (model.encode(pairs[side], convert_to_tensor=True) for side in ("anchor", "positive"))
print(torch.nn.functional.cross_entropy(20 * model.similarity(anchors, positives), torch.arange(32)).item())
"""


@pytest.fixture(scope="module")
def python(run):
    program = python_with("trl", "peft", "sentence_transformers")
    paths = {"PYTHONPATH": f"{ROOT}/include/lockstep:{ROOT}/examples/finetune"}
    return lambda *args: run(program, *args, env=paths, timeout=1800).stdout


@pytest.fixture(scope="module")
def sources(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    python("-c", CUT, folder, TEXT)
    return folder / "model", folder / "data.jsonl"


def losses(output, phase="train"):
    lines = map(json.loads, (output / "log.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if line["phase"] == phase]


def test_finetuning_matches_trl_packed_or_not_and_transformers_loads_the_result(run, python, sources, tmp_path):
    job = tmp_path / "job"
    python("-m", "lockstep_export.prepare", *sources, job, "--eval", sources[1])
    run("examples/finetune", job, tmp_path / "plain", "--rows=4", "--in-order", ranks=2)
    settings = {"bf16": False, "train_sampling_strategy": "sequential"}
    theirs = re.findall(
        r'^{"step".*"loss": (.*)}', python(ROOT / "examples/finetune/peer.py", *sources, json.dumps(settings)), re.M
    )
    assert len(theirs) == 9
    assert losses(tmp_path / "plain") == pytest.approx([float(loss) for loss in theirs], abs=1e-4)
    loaded = float(python("-c", LOSS_IN_TRANSFORMERS, tmp_path / "plain", sources[1]))
    assert losses(tmp_path / "plain", "evaluate")[-1] == pytest.approx(loaded, abs=1e-4)

    # Each step has all rows, however they are laid out.
    for name, flags in {"padded": [], "packed": ["--pack=700"]}.items():
        run("examples/finetune", job, tmp_path / name, "--accumulate=24", *flags, ranks=2)
    assert len(losses(tmp_path / "packed")) == 3
    assert losses(tmp_path / "packed") == pytest.approx(losses(tmp_path / "padded"), abs=2e-5)


def test_a_length_past_the_models_is_refused_before_anything_is_written(python, sources, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="the model takes a --max-length of"):
        python("-m", "lockstep_export.prepare", *sources, tmp_path / "job", "--max-length=100000000")
    assert not (tmp_path / "job").exists()


def test_trained_weights_are_never_replaced(python, sources, tmp_path):
    weights = tmp_path / "pretrained/model.safetensors"
    weights.parent.mkdir()
    weights.write_text("trained")
    with pytest.raises(pytest.fail.Exception, match=r"holds the weights model\.safetensors"):
        python("-m", "lockstep_export.prepare", *sources, tmp_path)
    assert not (tmp_path / "train.safetensors").exists()
    python("-m", "lockstep_export.prepare", *sources, tmp_path, "--data-only")
    assert weights.read_text() == "trained"


def test_transformers_loads_the_lora_adapter(run, python, sources, tmp_path):
    python("-m", "lockstep_export.prepare", *sources, tmp_path / "job", "--eval", sources[1], "--lora=4")
    run("examples/finetune", tmp_path / "job", tmp_path / "tuned", "--lr=3e-3", ranks=2)
    evaluations = losses(tmp_path / "tuned", "evaluate")
    assert evaluations[-1] < evaluations[0] - 0.1
    loaded = float(python("-c", LOSS_IN_TRANSFORMERS, tmp_path / "tuned", sources[1]))
    assert evaluations[-1] == pytest.approx(loaded, abs=1e-4)
    assert (tmp_path / "tuned/adapter_model.safetensors").stat().st_size < 1e6


def test_embeddings_take_negatives_from_all_ranks(run, python, tmp_path):
    sentences = [line.split() for page in sorted(ROOT.glob("docs/*.md")) for line in page.read_text().splitlines()]
    halves = [(" ".join(words[:8]), " ".join(words[8:])) for words in sentences if len(words) > 16][:400]
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text("".join(json.dumps({"anchor": a, "positive": b}) + "\n" for a, b in halves))
    python(ROOT / "examples/embeddings/prepare.py", pairs, tmp_path)
    done = run("examples/embeddings", tmp_path, ranks=2)
    ours = float(re.search(r"after: loss (\S+),", done.stdout)[1])
    assert ours == pytest.approx(
        float(python("-c", LOSS_IN_SENTENCE_TRANSFORMERS, tmp_path / "tuned", pairs)), abs=1e-4
    )
