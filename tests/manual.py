"""Parsing the manual's Markdown pages, with GitHub's rules for tables and anchors."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])


def get_relative_path(page):
    return page.relative_to(ROOT).as_posix()


@cache
def read_page(page):
    return page.read_text(encoding="utf-8")


@cache
def _parse_tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(read_page(page))


def get_code_blocks(page, *languages):
    return [
        token.content for token in _parse_tokens(page) if token.type == "fence" and token.info in languages
    ]


def first_example(name):
    """Return the first Python block of the page `name` under docs/."""
    return get_code_blocks(DOCS / name, "python")[0]


def get_code_spans_by_block(page):
    """Return the inline code spans of each paragraph, list item, heading or table cell that has any."""
    spans_by_block = (
        [part.content for part in token.children or () if part.type == "code_inline"]
        for token in _parse_tokens(page)
    )
    return [spans for spans in spans_by_block if spans]


def get_code_spans(page):
    return [span for spans in get_code_spans_by_block(page) for span in spans]


def get_links(page):
    """Return the targets of the links and images in `page`."""
    parts = (part for token in _parse_tokens(page) for part in token.children or ())
    return [target for part in parts if (target := part.attrGet("href") or part.attrGet("src"))]


def get_anchors(page):
    """Return the heading anchors of `page`."""
    counts = Counter()
    for opening, heading in pairwise(_parse_tokens(page)):
        if opening.type == "heading_open":
            title = "".join(part.content for part in heading.children)
            counts[re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{n}" if n else slug for slug, count in counts.items() for n in range(count)}
