"""The C++ in the README and the docs compiles, and their links lead somewhere.

A ```cpp block with `int main(` is a whole program. One that follows the line `<!-- file scope -->` stands at namespace
scope, where the later blocks of its page see it. Any other is a function body. The last two see docs_prelude.hpp.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(?P<language>\S*)\n(?P<code>.*?)^\1```", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^ *#include.*", re.MULTILINE)


@dataclass
class Block:
    page: Path
    line: int
    code: str
    file_scope: bool

    @property
    def is_program(self):
        return "int main(" in self.code

    def located(self):
        """The code, with errors pointing at the page."""
        return f'#line {self.line} "{self.page}"\n{self.code}'


def blocks_of(page):
    text = page.read_text()
    for fence in FENCE.finditer(text):
        if fence["language"] == "cpp":
            before = text[: fence.start()]
            yield Block(page, before.count("\n") + 2, fence["code"], before.rstrip().endswith("<!-- file scope -->"))


def translation_unit(pages, prelude=""):
    """Joins lists of blocks, each list in a namespace. Their includes run first, to stay outside it."""
    lines = [include for blocks in pages for block in blocks for include in INCLUDE.findall(block.code)] + [prelude]
    for index, blocks in enumerate(pages):
        lines.append(f"namespace page_{index} {{")
        for block in blocks:
            at_top = block.is_program or block.file_scope
            lines.append(block.located() if at_top else f"void line_{block.line}() {{\n{block.located()}}}")
        lines.append("}")
    return "\n".join(lines)


def assert_compiles(check_syntax, pages, prelude=""):
    assert any(pages), "no block of this kind was found"
    # An excerpt leaves results unused, and a main() inside a namespace loses its right to omit the return.
    done = check_syntax(translation_unit(pages, prelude), "-w")
    assert done.returncode == 0, done.stderr[:10000]


def test_programs_compile(check_syntax):
    assert_compiles(check_syntax, [[block] for page in PAGES for block in blocks_of(page) if block.is_program])


def test_excerpts_compile(check_syntax):
    pages = [[block for block in blocks_of(page) if not block.is_program] for page in PAGES]
    assert_compiles(check_syntax, pages, '#include "docs_prelude.hpp"')


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        assert target.exists(), f"{link} does not exist"
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), f"{link} names no heading"
