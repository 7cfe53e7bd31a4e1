"""PyTorch's own test samples pass, or docs/pytorch.md says why not."""

import re
from pathlib import Path

from torch_helpers import needs_newer_pytorch

from support import ROOT, python


@needs_newer_pytorch
def test_the_manual_lists_every_outcome():
    printed = python(Path(__file__).with_name("pytorch_samples.py")).stdout
    page = (ROOT / "docs/pytorch.md").read_text()
    table = page.partition("### PyTorch's own test samples")[2].partition("\n#")[0]
    listed = {
        f"{name},{group},{outcome}"
        for names, groups, outcome in re.findall(r"^\| (`.*?) \| (.*?) \| (.*?) \|", table, re.M)
        for name in re.findall(r"`(\w+)`", names)
        for group in groups.split(", ")
    }
    assert len(printed.splitlines()) >= 200
    assert set(printed.splitlines()) == listed
