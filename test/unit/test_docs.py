"""The manual's links lead somewhere, and its commands, codes and files are the program's."""

import ast
import re

import pytest

from sgl_eagle3.cli.main import parse_arguments
from support.manual import PAGES, ROOT, commands

PACKAGES = ROOT / "sgl_eagle3", ROOT / "python/sgl_eagle3_srt"
SOURCES = [file for package in PACKAGES for file in package.rglob("*.py")]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        assert not anchor or anchor in anchors(linked), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_pages_that_other_files_name_exist():
    for file in [*SOURCES, *ROOT.glob("monitoring/*"), *ROOT.glob("sgl_eagle3/heads/*/*.md")]:
        for name in re.findall(r"docs/[\w-]+\.md", file.read_text()):
            assert (ROOT / name).exists(), f"{file} names {name}"


def test_the_files_that_the_internals_name_exist():
    names = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs/internals.md").read_text())
    assert len(names) > 30
    for name in names:
        is_a_module = any(file.match(name) for file in SOURCES)
        assert is_a_module or any((top / name).exists() for top in (ROOT, *PACKAGES)), name


def finding_codes(file):
    """The first argument of whatever makes a finding: a string, or a constant of the module."""
    makers = r"Finding|CheckpointError|.*found\.(error|repaired|warning)|super\(\)\.__init__"
    module = ast.parse(file.read_text())
    assignments = (each for each in module.body if isinstance(each, ast.Assign))
    constants = {ast.unparse(each.targets[0]): each.value for each in assignments}
    for call in ast.walk(module):
        if (
            isinstance(call, ast.Call)
            and call.args
            and re.fullmatch(makers, ast.unparse(call.func))
        ):
            first = constants.get(ast.unparse(call.args[0]), call.args[0])
            if isinstance(first, ast.Constant) and re.fullmatch(r"[a-z-]+", str(first.value)):
                yield first.value


def test_the_reference_lists_every_finding_code_and_no_other():
    reference = (ROOT / "docs/reference.md").read_text()
    section = reference.partition("\n## Findings")[2].partition("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", section, re.M))
    in_source = {code for file in SOURCES for code in finding_codes(file)}
    assert set(re.findall(r"`(.*?)`", first_cells)) == in_source


def test_the_parser_takes_every_command_of_ours():
    ours = [
        words[words.index(program) + 1 :]
        for page in PAGES
        for words in commands(page)
        for program in ("sgl-eagle3", "sgl_eagle3")
        if program in words
    ]
    assert len(ours) > 15
    for words in ours:
        left_over = getattr(parse_arguments(words), "launch_flags", [])
        assert not left_over or "--engine" in words, words
