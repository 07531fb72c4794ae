"""Reads the manual's code blocks, and runs them in bash as a reader would."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from markdown_it import MarkdownIt

from tests.support.paths import PROJECT_ROOT

DOCS_DIRECTORY = PROJECT_ROOT / "docs"
MARKDOWN_PATHS = sorted([*PROJECT_ROOT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")])
DOCUMENTED_PORTS = ("8000", "8080", "8090")
SCRIPT_TIMEOUT_SECONDS = 280
_BLOCK_SEPARATOR = "<end of block>"

needs_shell_tools = pytest.mark.skipif(
    not (os.environ.get("CI") or all(map(shutil.which, ("curl", "jq")))), reason="needs curl and jq"
)


def parse_markdown(path):
    return MarkdownIt("commonmark").enable("table").parse(path.read_text("utf-8"))


def list_code_blocks(page, heading=None):
    """Return (language, text) for each block of `page`, or only for those directly under `heading`."""
    tokens, blocks, current_heading = parse_markdown(DOCS_DIRECTORY / page), [], None
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            current_heading = tokens[index + 1].content
        elif token.type == "fence" and heading in (None, current_heading):
            blocks.append((token.info, token.content))
    return blocks


def extract_code(page, language, heading=None):
    return [text for block_language, text in list_code_blocks(page, heading) if block_language == language]


def run_blocks(blocks, directory, **variables):
    """Run the `sh` blocks in one shell, and return its output. A `text` block shows the preceding output.

    The shell starts in `directory`, which stands for the project's. Only the documented ports are replaced.
    """
    (directory / ".venv").symlink_to(sys.prefix)
    (directory / "examples").symlink_to(PROJECT_ROOT / "examples")
    script = "".join(f"{text}echo '{_BLOCK_SEPARATOR}'\n" for language, text in blocks if language == "sh")
    exit_code, output = _run_bash(_replace_ports(script), directory, variables)
    assert exit_code == 0, output

    block_outputs, block_output = iter(output.split(_BLOCK_SEPARATOR)), ""
    for language, text in blocks:
        if language == "sh":
            block_output = next(block_outputs)
        elif language == "text":
            assert contains_lines(block_output, text), f"Expected:\n{text}\nActual:\n{block_output}"
    return output


def contains_lines(output, expected_text):
    """Return whether `output` has each line of `expected_text`, in order. `…` matches any text."""
    actual_lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(map(re.escape, line.split("…"))) for line in expected_text.splitlines())
    return all(any(re.fullmatch(pattern, line) for line in actual_lines) for pattern in patterns)


def _replace_ports(script):
    with ExitStack() as stack:
        free_ports = {
            port: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in DOCUMENTED_PORTS
        }
    return re.sub(rf"\b({'|'.join(DOCUMENTED_PORTS)})\b", lambda match: str(free_ports[match[0]]), script)


def _run_bash(script, directory, variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FISCALFLOW_")}
    environment = inherited | {"TMPDIR": str(directory), "no_proxy": "*", "PYTHONUTF8": "1"} | variables
    output_path = directory / "shell.log"
    with (
        output_path.open("wb") as output_file,
        subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output_file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as shell,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(SCRIPT_TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)  # Also ends the servers that the script started.
    return shell.returncode, output_path.read_text("utf-8")
