"""Runs each tutorial from start to end, and compares the output with what it shows."""

import pytest

from tests.docs.support import DOCS_DIRECTORY, contains_lines, list_code_blocks, needs_shell_tools, run_blocks


@needs_shell_tools
@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", sorted(path.name for path in (DOCS_DIRECTORY / "tutorials").iterdir()))
def test_a_tutorial_gives_the_output_that_it_shows(name, tmp_path):
    blocks = list_code_blocks(f"tutorials/{name}")
    assert [language for language, _ in blocks].count("text") >= 5
    run_blocks(blocks, tmp_path)


@pytest.mark.parametrize(
    ("expected_text", "is_match"),
    [("a 1\nc…", True), ("…2", True), ("b 2\na 1", False), ("a", False), ("a 1\na 1", False)],
)
def test_expected_lines_must_be_whole_and_in_order(expected_text, is_match):
    assert contains_lines("a   1\nb 2\nc 3\n", expected_text) is is_match
