"""The README's and the manual's examples run, their links lead somewhere, and the reference is complete."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

from exgrad.graph.graph import forget_topologies
from exgrad.ops import OPS

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[be]*/README.md")])
MODULES = ["exgrad"] + [
    f"exgrad.{name}"
    for name in ("losses", "einsum", "optim", "sharpness", "cluster", "mislabel", "store", "influence")
]
BLOCK = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)


def blocks(page):
    text = page.read_text(encoding="utf-8")
    found = [match for match in BLOCK.finditer(text) if not match[1]]
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


@pytest.fixture(autouse=True)
def operations_as_before():
    """A page defines operations of its own."""
    known = dict(OPS)
    yield
    if known != OPS:
        OPS.clear()
        OPS.update(known)
        forget_topologies()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    torch.manual_seed(0)
    namespace = {"__name__": "__docs__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], link


def public_names():
    for module in map(importlib.import_module, MODULES):
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in names)


def test_the_reference_names_everything_public():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.MULTILINE)
    assert [name for name, _ in public_names() if name not in listed] == []


def test_everything_public_has_a_docstring_with_an_example():
    """pytest runs the examples, as doctests."""
    examples_of = doctest.DocTestParser().get_examples
    assert [name for name, value in public_names() if not examples_of(value.__doc__ or "")] == []
