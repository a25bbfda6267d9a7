"""The manual's links lead somewhere, and its commands are ones that the program takes."""

import re

import pytest

from sgl_eagle3.cli.main import parse_arguments
from support.manual import PAGES, commands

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
