"""The C++ in the README and the docs compiles, their links lead somewhere, and they cover every public name.

A ```cpp block with `int main(` is a whole program. One that follows the line `<!-- file scope -->` stands at namespace
scope, where the later blocks of its page see it. Any other is a function body. The last two see docs_prelude.hpp.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import pytest
from public_names import names_in, public_names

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


def anchor_of(heading):
    return re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")


def anchors(page):
    return {anchor_of(heading) for heading in re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE)}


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


REFERENCE = ROOT / "docs/reference.md"
# What the trainer calls in any policy. extending.md has these once for all.
POLICY_MEMBERS = {
    *("declaration", "hooks", "name", "needs_settings", "refuse", "fields", "Algorithm", "State", "state", "run"),
    *("before_update", "after_step", "save", "load", "configure", "reduce", "conclude", "encode", "decode"),
    *("sharing", "next_meeting", "average", "synchronize"),
}


def section(page, anchor):
    """From a heading up to the next of its level or above. With no anchor, the whole page."""
    text = page.read_text()
    # Blanked, a comment in a block of code is no heading.
    headings = re.finditer(r"^(#+) +(.*)", FENCE.sub(lambda fence: " " * len(fence[0]), text), re.MULTILINE)
    for heading in headings:
        if anchor_of(heading[2]) == anchor:
            ends = (later.start() for later in headings if len(later[1]) <= len(heading[1]))
            return text[heading.start() : next(ends, None)]
    return text


def identifiers(text):
    """Those in blocks of code, in backticks and in headings."""
    code = [fence["code"] for fence in FENCE.finditer(text)] + re.findall(r"`.*?`|(?m:^#.*)", FENCE.sub("", text))
    return set(re.findall(r"\w+", " ".join(code)))


@pytest.fixture(scope="module")
def names():
    return public_names()


@pytest.fixture(scope="module")
def index():
    """The page and the anchor that the reference's index gives for each name."""
    links = re.findall(r"\[`(\w+)`\]\(([^)#]*)#?([^)]*)\)", section(REFERENCE, "index"))
    return {name: (REFERENCE.parent / path if path else REFERENCE, anchor) for name, path, anchor in links}


def test_public_names_are_found_in_every_form():
    code = """namespace lockstep { inline namespace LOCKSTEP_ABI {
      namespace detail { struct Hidden {}; }
      template <class T> requires std::is_enum_v<T> std::map<int, T> function(T value = {}) { return {}; }
      enum class Kind : int { first = 1, second };
      using Alias = std::function<void()>;
      class Type : public Base {
        int hidden_;
       public:
        Type() : hidden_{1} {}
        std::function<void(int)> field = {};
        void method() const;
       private:
        void hidden();
      };
      inline void Type::hidden() {}
    }}"""
    found = {".".join(path[1:]) for path in names_in(code)}
    assert found == {"function", "Kind", "Kind.first", "Kind.second", "Alias", "Type", "Type.field", "Type.method"}


def test_the_index_lists_exactly_the_public_names(names, index):
    assert set(index) == {name.path[0] for name in names}


def test_each_name_stands_where_the_index_points(index):
    assert [name for name, place in index.items() if name not in identifiers(section(*place))] == []


def test_each_public_member_is_on_the_page_of_its_type(names, index):
    words = {page: identifiers(page.read_text()) for page, _ in index.values()}
    reference = REFERENCE.read_text()
    missing = []
    for name in names:
        owner, *members = name.path
        if not members or owner not in index or owner == "algorithms":
            continue
        if name.header.startswith("policies/") and members[0] in POLICY_MEMBERS:
            continue
        if members[-1] not in words[index[owner][0]] and "::".join(name.path) not in reference:
            missing.append("::".join(name.path))
    assert missing == []
