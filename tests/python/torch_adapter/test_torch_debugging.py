"""The checked mode and recordings, in forward and backward."""

import json
import math

import pytest
import torch
from torch_helpers import every_device
from torch_losses import (
    LOSSES,
    every_loss,
    leaf,
)

import nativeops
import nativeops.torch as nt


def recorded(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/*.json"))]


def test_follows_pytorchs_thread_count(tmp_path):
    before = torch.get_num_threads()
    try:
        with nativeops.record(tmp_path):
            for threads in (1, 3):
                torch.set_num_threads(threads)
                LOSSES["ctc"](leaf())
    finally:
        torch.set_num_threads(before)
    assert [call["threads"] for call in recorded(tmp_path)] == [1, 3]


@every_device
@every_loss
def test_checked_mode_covers_forward_and_backward(device, loss_of):
    x = leaf(device)
    loss = loss_of(x)
    with nativeops.checked():
        with pytest.raises(nativeops.NotFiniteError, match=r"d_\w+\["):
            (loss * math.nan).backward()
        with pytest.raises(nativeops.NotFiniteError):
            loss_of(x * math.nan)


@every_device
@every_loss
def test_recordings_name_the_caller_and_replay(device, loss_of, tmp_path):
    with nativeops.record(tmp_path):
        loss_of(leaf(device)).backward()
    (forward, backward), code = recorded(tmp_path), loss_of.__code__
    assert (forward["file"], forward["line"]) == (code.co_filename, code.co_firstlineno)
    assert backward["file"] == __file__
    assert "saved" not in backward["inputs"]
    assert [call.outcome for call in nativeops.replay(tmp_path)] == ["agrees"] * 2


@pytest.mark.parametrize("options", [{}, {"proj_size": 2, "bias": False}])
def test_each_direction_replays(options, tmp_path):
    with nativeops.record(tmp_path):
        nt.LSTM(4, 5, bidirectional=True, **options)(leaf())[0].sum().backward()
    assert [call.outcome for call in nativeops.replay(tmp_path)] == ["agrees"] * 4
