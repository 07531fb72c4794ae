"""Checks every relative link and anchor in the Markdown files, and every page that the code mentions."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.support import DOCS_DIRECTORY, MARKDOWN_PATHS, parse_markdown
from tests.support.paths import PROJECT_ROOT

SOURCE_SUFFIXES = {".py", ".yml", ".service", ".bicep", ".html", ".sql"}


@cache
def list_anchors(path):
    """Return the anchors that GitHub generates for the headings of `path`."""
    anchors, slug_counts = [], Counter()
    for token, inline_token in pairwise(parse_markdown(path)):
        if token.type == "heading_open":
            title = "".join(child.content for child in inline_token.children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            anchors.append(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
    return anchors


def iter_relative_links(path):
    """Yield the target file and the anchor of each link and image in `path` that has no scheme."""
    for token in parse_markdown(path):
        for child in token.children or ():
            if (url := child.attrs.get("href") or child.attrs.get("src")) and not urlsplit(url).scheme:
                name, _, anchor = unquote(url).partition("#")
                yield ((path.parent / name).resolve() if name else path), anchor


def is_valid_link(target, anchor):
    return target.exists() and (not anchor or anchor in list_anchors(target))


def list_broken_links(path):
    return [
        f"{target}#{anchor}"
        for target, anchor in iter_relative_links(path)
        if not is_valid_link(target, anchor)
    ]


@pytest.mark.parametrize("path", MARKDOWN_PATHS, ids=lambda path: str(path.relative_to(PROJECT_ROOT)))
def test_no_link_is_broken(path):
    assert list_broken_links(path) == []


def test_a_missing_file_and_a_missing_anchor_are_found(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("# Run `a.b`, now\n\n|x|\n|-|\n|[a](#run-ab-now) [b](page.md#other) ![c](c.png)|\n")
    assert list_broken_links(path) == [f"{path}#other", f"{tmp_path}/c.png#"]


def test_the_index_links_to_every_page():
    index_path = DOCS_DIRECTORY / "README.md"
    linked_paths = {target for target, _ in iter_relative_links(index_path)}
    assert set(DOCS_DIRECTORY.rglob("*.md")) - linked_paths == {index_path}


def test_every_page_that_the_code_mentions_exists():
    mentions = {
        (path.name, page, anchor)
        for directory in PROJECT_ROOT.glob("[a-z]*/")
        for path in directory.rglob("*")
        if path.suffix in SOURCE_SUFFIXES
        for page, anchor in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text("utf-8"))
    }
    assert len(mentions) >= 5
    assert [name for name, page, anchor in mentions if not is_valid_link(PROJECT_ROOT / page, anchor)] == []


def test_every_source_path_that_the_manual_mentions_exists():
    paths = {
        path
        for page in MARKDOWN_PATHS
        for path in re.findall(r"`([a-z_]+/[\w/]*(?:\.py|\.sql|/))`", page.read_text("utf-8"))
        if (PROJECT_ROOT / path.partition("/")[0]).is_dir()
    }
    assert len(paths) >= 20
    assert [path for path in paths if not (PROJECT_ROOT / path).exists()] == []
