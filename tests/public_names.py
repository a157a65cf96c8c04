"""Lists the library's public names from the text of its headers, which is quicker than asking a compiler."""

import re
from dataclasses import dataclass
from pathlib import Path

LIBRARY = Path(__file__).resolve().parent.parent / "include/lockstep"
NOT_CODE = re.compile(r"""^#.*|//.*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\])'|\[\[.*?\]\]""", re.MULTILINE)
TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
TYPE = re.compile(r"\b(?P<kind>class|struct|enum class) (?P<name>\w+)(?: final)? *(?:: [^()]*)?$")
DECLARED = re.compile(r"(?:TORCH_ARG\(.*, |TORCH_MODULE\(|(?<![\w:]))(?P<name>\w+) *(?:[(=)]|$)")
# These bring no name of ours.
NAMELESS = re.compile(r"\b(?:operator|friend|override|static_assert)\b|^using [\w:]+$|^,|~\w+\(")


@dataclass(frozen=True, order=True)
class Name:
    path: tuple[str, ...]  # Such as ("Trainer", "step").
    header: str


def statements(code):
    """Yields each statement of a scope, as its text before any braces and the text inside those."""
    start = opening = depth = 0
    for mark in re.finditer(r"[(){};]", code):
        if mark[0] == "{" and depth == 0:
            opening = mark.start()
        depth += (mark[0] in "({") - (mark[0] in ")}")
        if depth == 0 and mark[0] == "}":
            yield code[start:opening], code[opening + 1 : mark.start()]
            start = mark.end()
        elif depth == 0 and mark[0] == ";":
            yield code[start : mark.start()], ""
            start = mark.end()


def simplified(head):
    """On one line, and without template arguments or a constraint in parentheses."""
    head = re.sub(r"\brequires\((?:[^()]|\([^()]*\))*\)", "", " ".join(head.split()))
    while TEMPLATE_ARGUMENTS.search(head):
        head = TEMPLATE_ARGUMENTS.sub("", head)
    return head.strip()


def names_in(code, scope=(), is_public=True):
    for text, body in statements(code):
        *labels, head = re.split(r"\b(public|protected|private):(?!:)", text)
        is_public = labels[-1] == "public" if labels else is_public
        head = simplified(head)
        if not is_public or not head or NAMELESS.search(head):
            continue
        if head.startswith("inline namespace"):
            yield from names_in(body, scope)
        elif head.startswith("namespace"):
            inner = (*scope, *head.split()[1].split("::"))
            if "detail" not in inner:
                yield from names_in(body, inner)
        elif declared := TYPE.search(head):
            inner = (*scope, declared["name"])
            yield inner
            members = body.replace(",", ";") + ";" if declared["kind"] == "enum class" else body
            yield from names_in(members, inner, is_public=declared["kind"] != "class")
        elif not re.match(r"[^(=]*\w::\w+ *\(", head) and (declared := DECLARED.search(head)):
            is_constructor = scope and declared["name"] == scope[-1]
            if not is_constructor:
                yield (*scope, declared["name"])


def public_names():
    """All in `lockstep` outside `detail`, with the public members of classes and the enumerators."""
    return sorted(
        {
            Name(path[1:], str(header.relative_to(LIBRARY)))
            for header in LIBRARY.rglob("*.hpp")
            for path in names_in(NOT_CODE.sub("", header.read_text()))
            if path[0] == "lockstep"
        }
    )
