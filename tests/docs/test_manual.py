"""What the manual names exists."""

import inspect
import re

import pytest

import virtstain
from tests.docs.pages import ROOT, code_blocks, every_page, shell_commands, tokens
from tests.helpers import commands

PYTHON = ROOT / "docs/python.md"
OPTION = r"(?<![\w-])--[a-z][a-z-]*"
QUPATH_OPTIONS = {"--no-crop"}


def options_of(command):
    return {"--help", *(name for option in command.params for name in (*option.opts, *option.secondary_opts))}


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


@every_page
def test_commands_and_their_options_exist(page):
    known = commands()
    for line in (*map(" ".join, shell_commands(page)), *spans(page)):
        if found := re.search(r"(?:^|-m )virtstain ((?:models )?[a-z][\w-]*)(.*)", line):
            assert found[1] in known, line
            assert set(re.findall(OPTION, found[2])) <= options_of(known[found[1]]), line


@every_page
def test_options_in_the_text_exist(page):
    known = commands()
    benchmarks = re.findall(OPTION, (ROOT / "benchmarks/__main__.py").read_text())
    anywhere = {"--version", *benchmarks, *QUPATH_OPTIONS}.union(*map(options_of, known.values()))
    for span in spans(page):
        command = known.get(span.partition(" --")[0])
        if command or span.startswith("--"):
            assert set(re.findall(OPTION, span)) <= (options_of(command) if command else anywhere), span


def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(code_blocks(PYTHON, "python")), names)
    assert (names["result"].width, names["rgb"].shape) == (800, (256, 512, 3))
    assert names["specimen"].to_he(names["in_ihc"])[0] == pytest.approx([220, 380], abs=20)


def test_the_python_page_gives_every_function_with_its_own_arguments():
    calls = dict(call.groups() for span in spans(PYTHON) if (call := re.fullmatch(r"(\w+)\((.*)\)", span)))
    functions = {name for name in virtstain.__all__ if inspect.isfunction(getattr(virtstain, name))}
    assert functions <= calls.keys()
    for name in functions:
        given = set(re.findall(r"\b[a-z_]+\b", re.sub(r'\(.*?\)|".*?"', "", calls[name])))
        assert given <= inspect.signature(getattr(virtstain, name)).parameters.keys(), name
