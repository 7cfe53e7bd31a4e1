"""The docs' Python runs, and the reference covers the package."""

import inspect

import pytest

import nativeops.torch
import run_snippets
from support import ROOT, python, referenced

PAGES = [p for p in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")) if run_snippets.snippets(p)]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_snippets_run(page):
    python(run_snippets.__file__, page)


def test_a_failing_snippet_is_reported_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n- item\n  ```python\n  assert x == 2\n  ```\n")
    errors = python(run_snippets.__file__, page, returncode=1).stderr
    assert 'page.md", line 7' in errors
    assert "AssertionError" in errors


@pytest.mark.parametrize(
    ("module", "name"),
    [(each, name) for each in (nativeops, nativeops.torch) for name in each.__all__],
)
def test_public_name_is_documented(module, name):
    assert inspect.getdoc(getattr(module, name))
    assert name in referenced()
