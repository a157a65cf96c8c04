"""Turns a JSONL file of chats, of prompts and completions, or of texts into rows of tokens and their targets."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

IGNORED = -100  # The target of a token that has no loss.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARK = "LockstepMarksThisMessage"
Row = dict[str, Any]
_Labelled = tuple[list[int], list[int]]  # Tokens, and the same with IGNORED in place of those that are not learnt.


def read_lines(path: Path, tokenizer: Any, max_length: int, truncate: bool) -> Iterator[list[Row]]:
    """The rows of each line that is not blank. A token's target is the next token, or else IGNORED."""
    # Bytes that are not UTF-8 get through to json.loads, so that the error has the line's number.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                record = json.loads(line.encode(errors="surrogateescape"))
                yield [_row(*each, max_length, truncate) for each in _tokenize(record, tokenizer)]
            except json.JSONDecodeError as error:
                reason = f"{error.msg} at column {error.pos + 1}; each line must be one JSON object, in UTF-8"
                raise ValueError(f"lockstep: {path}, line {number}: {reason}") from None
            except (TypeError, ValueError, TemplateError) as error:
                raise ValueError(f"lockstep: {path}, line {number}: {error}") from None


def _row(tokens: list[int], labels: list[int], max_length: int, truncate: bool) -> Row:
    if len(tokens) > max_length and not truncate:
        raise ValueError(f"it has {len(tokens)} tokens; raise --max-length from {max_length}, or give --truncate")
    targets = np.array([*labels[1:max_length], IGNORED], np.int32)
    if (targets == IGNORED).all():
        raise ValueError(f"it has nothing to learn in its first {len(targets)} tokens")
    return {"input_ids": np.array(tokens[:max_length], np.int32), "targets": targets}


def _tokenize(record: Any, tokenizer: Any) -> list[_Labelled]:
    match record:
        case {"messages": list(messages)}:
            return _chat(messages, 0, record, tokenizer)
        case {"prompt": list(prompt), "completion": list(completion)}:
            return _chat(prompt + completion, len(prompt), record, tokenizer)
        case {"prompt": str(prompt), "completion": str(completion)} if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            return _chat(messages, 1, record, tokenizer)
        case {"prompt": str(prompt), "completion": str(completion)}:
            tokens = _document(prompt + completion, tokenizer)
            return [(tokens, _labels_after(tokenizer.encode(prompt, verbose=False), tokens))]
        case {"text": str(text)}:
            tokens = _document(text, tokenizer)
            return [(tokens, tokens)]
    raise ValueError(
        'it needs a list "messages", a "prompt" and a "completion" that are both strings or both lists, or a string '
        f'"text", but is {json.dumps(record):.100}'
    )


def _document(text: str, tokenizer: Any) -> list[int]:
    tokens = tokenizer.encode(text, verbose=False)
    has_end = tokenizer.eos_token_id in (None, *tokens[-1:])
    return tokens if has_end else [*tokens, tokenizer.eos_token_id]


def _labels_after(prompt: list[int], tokens: list[int]) -> list[int]:
    """The answer starts where the two differ, since the prompt's last token may have merged with its first."""
    start = next((i for i, (a, b) in enumerate(zip(prompt, tokens, strict=False)) if a != b), len(prompt))
    return ([IGNORED] * start + tokens[start:])[: len(tokens)]


def _prompt_and_whole(turns: list[Any], render: Callable[[list[Any], bool], str]) -> tuple[str, str]:
    """The text without the last turn, and with it. Both are the same up to the end of the prompt's last message."""
    *earlier, question, answer = turns
    prompt, whole = render(turns[:-1], True), render(turns, False)
    if whole.startswith(prompt):
        return prompt, whole
    # Mistral's template drops the system message once an answer follows. A mark shows what comes after the question.
    marked = [*earlier, {**question, "content": _MARK}]
    prompt_end = render(marked, True).rpartition(_MARK)[2]
    whole_end = render([*marked, answer], False).rpartition(_MARK)[2]
    start = prompt.removesuffix(prompt_end)
    if whole.startswith(start):
        return prompt, whole
    if not (prompt.endswith(prompt_end) and whole.endswith(whole_end)):
        raise ValueError("the chat template rewrites the prompt when an answer follows; use one that only appends")
    return prompt, start + whole_end


def _chat(messages: list[Any], first_answer: int, record: Row, tokenizer: Any) -> list[_Labelled]:
    """An answer is what the template adds to its prompt. One that changes the earlier turns starts another row."""
    if not tokenizer.chat_template:
        raise ValueError("it is a chat, but the model has no chat template")
    for message in messages:
        has_role = isinstance(message, dict) and message.get("role") in _ROLES
        if not has_role or not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise ValueError(f'a message needs a string "content" and a "role" of {_ROLES}, but is {message!r:.100}')

    def render(turns: list[Any], as_prompt: bool) -> str:
        options = {"tools": record.get("tools") or None, "add_generation_prompt": as_prompt, "tokenize": False}
        return tokenizer.apply_chat_template(turns, **options)

    def tokens_of(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    rows: list[_Labelled] = []
    for turn in range(max(first_answer, 1), len(messages)):
        if messages[turn]["role"] != "assistant":
            continue
        prompt, tokens = map(tokens_of, _prompt_and_whole(messages[: turn + 1], render))
        labels = _labels_after(prompt, tokens)
        if rows and tokens[: len(rows[-1][0])] == rows[-1][0]:
            _, earlier = rows.pop()
            labels[: len(earlier)] = earlier
        rows.append((tokens, labels))
    if not rows:
        raise ValueError("the chat has no answer from the assistant")
    return rows
