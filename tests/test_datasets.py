"""What write_dataset writes, the safetensors package and ls::Dataset read. And how JSONL becomes rows."""

import json
import os
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "include/lockstep"))
from lockstep_export import write_dataset
from lockstep_export.chats import read_lines


def test_both_readers_get_what_was_written(run, tmp_path):
    path = tmp_path / "rows.safetensors"
    tokens = [[], [7, 8, 9], [5]]
    rows = (
        {"tokens": each, "good": i == 1, "score": i / 2, "image": torch.full((2, 2), i, dtype=torch.uint8)}
        for i, each in enumerate(tokens)
    )
    assert write_dataset(rows, path) == 3
    stored = load_file(path)
    assert stored["tokens"].tolist() == [7, 8, 9, 5]
    assert stored["tokens.offsets"].tolist() == [0, 0, 3, 4]
    assert stored["image"].shape == (3, 2, 2)

    lines = run("tests/rows", path, "tokens", "good", "score", "image").stdout.splitlines()
    assert lines[:4] == ["Long", "Bool 0", "Float 0", "Byte 0 0 0 0"]
    assert lines[4:8] == ["Long 7 8 9", "Bool 1", "Float 0.5", "Byte 1 1 1 1"]
    assert lines[8:] == ["Long 5", "Bool 0", "Float 1", "Byte 2 2 2 2"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 0.5, 2], np.float32),
        ([[3] * 300_000, [0.5] * 300_000], np.float32),
        ([True, 2], np.int64),
        ([np.uint64(2**63 + 1), 2], np.uint64),
        ([np.int8(1), 300], np.int64),
        ([0.5, np.float64(0.1)], np.float64),
        ([[np.array([1700000001.5])]], np.float64),
        ([torch.tensor([1.5, 2.0**100], dtype=torch.bfloat16, requires_grad=True)], np.float32),
        ([[torch.tensor([1.5], dtype=torch.bfloat16)] * 2], np.float32),
    ],
)
def test_a_column_gets_a_type_that_holds_all_its_rows_in_any_order(tmp_path, values, dtype):
    def plain(value):
        if isinstance(value, list):
            return [plain(each) for each in value]
        return value.tolist() if hasattr(value, "tolist") else value

    for ordered in (values, values[::-1]):
        write_dataset(({"a": each} for each in ordered), tmp_path / "rows.safetensors")
        stored = load_file(tmp_path / "rows.safetensors")["a"]
        assert stored.dtype == dtype
        assert stored.tolist() == plain(ordered)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([], "needs a row"),
        ([{"a": 1}, {"b": 1}], "row 1 has the columns"),
        ([{"a": 1}, {"a": "text"}], "column a of row 1: 'text' is not a number"),
        ([{"a": 1}, {"a": None}], "column a of row 1: None is not a number"),
        ([{"a": 2**24 + 1}, {"a": 0.5}], "row 1: float32 cannot hold .* give every row one type"),
        ([{"a": 0.5}, {"a": 2**24 + 1}], "row 1: float32 cannot hold .* give every row one type"),
        ([{"a": [[1, 2]]}, {"a": [[1]]}], "only the first dimension may vary"),
        ([{"a": 1}, {"a": []}], "only the first dimension may vary"),
    ],
)
def test_a_bad_row_is_named_and_the_old_file_stays(tmp_path, rows, cause):
    path = tmp_path / "rows.safetensors"
    path.write_text("old")
    with pytest.raises(ValueError, match=cause):
        write_dataset(rows, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_the_whole_file_is_on_the_disk_before_it_appears(tmp_path, monkeypatch):
    path, synced = tmp_path / "rows.safetensors", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, path.exists())))
    write_dataset([{"a": 1}], path)
    assert synced == [(path.stat().st_size, False)]


def test_memory_does_not_grow_with_the_file(run, tmp_path):
    path = tmp_path / "rows.safetensors"
    tracemalloc.start()
    write_dataset(({"tokens": np.ones(i % 1000 + 1, np.int64), "label": i} for i in range(20_000)), path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows, _, kilobytes = run("tests/rows", path, "pack").stdout.split()
    assert path.stat().st_size > 80e6
    assert int(rows) == 20_000
    assert peak < 2e6
    assert int(kilobytes) < 20e3


class Letters:
    """A tokenizer of characters. Its template hides the thoughts of all but the last turn, as Qwen's does."""

    eos_token_id = ord("$")
    chat_template = "yes"

    def encode(self, text, **_):
        return [ord(letter) for letter in text]

    def apply_chat_template(self, turns, add_generation_prompt, **_):
        shown = [each["content"] if each is turns[-1] else each["content"].split("|")[-1] for each in turns]
        text = "".join(f"{each['role'][0]}:{content}$" for each, content in zip(turns, shown, strict=True))
        return text + "a:" * add_generation_prompt


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": each} for i, each in enumerate(contents)]


def rows_of(tmp_path, content, max_length=50, truncate=False):
    """Each row's text, and its targets with a dot for each that is ignored."""
    (tmp_path / "data.jsonl").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    lines = read_lines(tmp_path / "data.jsonl", Letters(), max_length, truncate)
    return [
        tuple("".join(chr(token) if token > 0 else "." for token in row[name]) for name in ("input_ids", "targets"))
        for rows in lines
        for row in rows
    ]


def test_only_answers_are_learnt(tmp_path):
    assert rows_of(tmp_path, {"messages": chat("1", "2", "3", "4")}) == [("u:1$a:2$u:3$a:4$", ".....2$......4$.")]
    assert rows_of(tmp_path, {"prompt": "1", "completion": "2"}) == [("u:1$a:2$", ".....2$.")]
    turns = chat("1", "2", "3", "4")
    assert rows_of(tmp_path, {"prompt": turns[:3], "completion": turns[3:]})[0][1] == ".............4$."
    assert rows_of(tmp_path, {"text": "abc"}) == [("abc$", "bc$.")]
    assert rows_of(tmp_path, {"text": "abcde"}, max_length=3, truncate=True) == [("abc", "bc.")]
    assert rows_of(tmp_path, {"messages": chat("1", "t|2", "3", "4")}) == [
        ("u:1$a:t|2$", ".....t|2$."),
        ("u:1$a:2$u:3$a:4$", ".............4$."),
    ]


def test_an_answer_follows_the_prompt_that_it_would_be_generated_from(tmp_path, monkeypatch):
    def as_mistral(self, turns, **_):
        """The system message joins the user's turn only if that is the last."""
        system, *others = turns
        return "".join(
            f"[{system['content'] * (each is turns[-1])}{each['content']}]"
            if each["role"] == "user"
            else each["content"] + "$"
            for each in others
        )

    monkeypatch.setattr(Letters, "apply_chat_template", as_mistral)
    messages = [{"role": "system", "content": "s"}, *chat("1", "1", "3", "4")]
    assert rows_of(tmp_path, {"messages": messages}) == [("[s1]1$", "...1$."), ("[1]1$[s3]4$", "........4$.")]


def test_a_file_from_windows_is_read_like_a_clean_one(tmp_path):
    content = '\ufeff{"text": "é\u2028"}\r\n\r\n{"text": "b"}'.encode()
    assert [text for text, _ in rows_of(tmp_path, content)] == ["é\u2028$", "b$"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "each line must be one JSON object"),
        (b'{"text": "\xe9"}', "can't decode"),
        (b'{"question": "a"}', 'it needs a list "messages"'),
        (b'{"text": "' + b"a" * 50 + b'"}', "it has 51 tokens"),
        (b'{"text": ""}', "nothing to learn"),
        (json.dumps({"messages": chat("1")}).encode(), "no answer"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "a message needs"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{cause}"):
        rows_of(tmp_path, b'{"text": "a"}\n\n' + line)
