"""The examples in the README and the manual run as typed, and their links lead somewhere."""

import inspect
import os
import pkgutil
import re
import shlex
import sys
from types import ModuleType

import pytest

from mmweights.cli.main import main
from tests.ranks.launch import LOOPBACK
from tests.support import ROOT, pretrained, python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLISHED_MODEL = "distilbert/distilgpt2"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def run_python(text, script):
    """Run a block, or write it to the file that its first line names."""
    if named := re.match(r"# (\w+\.py)\n", text):
        with open(named[1], "w") as file:
            file.write(text)
        return
    if PUBLISHED_MODEL in text:
        pretrained(PUBLISHED_MODEL)  # With no network, this skips the rest of the page.
    exec(compile(text, script.__name__, "exec"), vars(script))


def run_commands(text):
    """Run those that use mmweights. The scripts in tools/ and SLURM's have tests of their own."""
    for line in text.splitlines():
        if line.startswith("mmweights "):
            assert main(shlex.split(line, comments=True)[1:]) == 0, line
        elif line.startswith("torchrun ") and "tools/" not in line:
            python("-m", "torch.distributed.run", *line.split()[1:], cwd=os.getcwd())


@pytest.mark.filterwarnings("ignore:.*nothing that fits head.weight")  # The recipe expects it.
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    script = ModuleType("example")
    monkeypatch.setitem(sys.modules, script.__name__, script)
    for language, text in blocks(page, "python", "sh"):
        if language == "python":
            run_python(text, script)
        else:
            run_commands(text)


def test_the_reference_has_the_real_signatures():
    text = "".join(text for _, text in blocks(ROOT / "docs" / "api.md", "text"))
    listed = dict(re.findall(r"^([\w.]+)\((.*?)\)$", text, re.DOTALL | re.MULTILINE))
    assert len(listed) == 13
    for name, arguments in listed.items():
        function = pkgutil.resolve_name(f"mmweights.{name.removeprefix('mmweights.')}")
        real = inspect.signature(function).parameters.values()
        shown = inspect.signature(eval(f"lambda {' '.join(arguments.split())}: None")).parameters
        expected = [(p.name, p.kind, p.default) for p in real if p.name != "self"]
        assert [(p.name, p.kind, p.default) for p in shown.values()] == expected


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []
