"""Runs the ```python blocks of Markdown pages: each page's in order and in one namespace.

Usage: run_snippets.py [--first] PAGE... It needs only the standard library, and works in an empty
temporary folder. The option runs only each page's first block.
"""

import os
import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

_BLOCK = re.compile(r"^([ ]*)```python[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def snippets(page):
    """Each block's code, after blank lines that make a traceback show the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in _BLOCK.finditer(text)
    ]


def run(page, first_only):
    blocks = snippets(page)[: 1 if first_only else None]
    if not blocks:
        sys.exit(f"{page} has no Python to run")
    module = sys.modules["snippets"] = types.ModuleType("snippets")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for block in blocks:
            exec(compile(block, str(page), "exec"), vars(module))
    print(f"{page.name}: ran {len(blocks)} of its Python blocks")


if __name__ == "__main__":
    for each in [Path(name).resolve() for name in sys.argv[1:] if name != "--first"]:
        run(each, "--first" in sys.argv)
