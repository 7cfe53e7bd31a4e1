"""Models that leave Python: ONNX, torch.export and the compiler."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch_helpers import needs_newer_pytorch

import nativeops.torch as nt
from nativeops.torch._private import allow_recurrent_module
from support import python

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:Exporting a model to ONNX with a batch_size",
)


class Model(nn.Module):
    """Plain, ragged and projected calls, and a cell."""

    def __init__(self):
        super().__init__()
        self.plain = nt.LSTM(3, 4, batch_first=True)
        self.ragged = nt.LSTM(4, 5, batch_first=True, bidirectional=True)
        self.projected = nt.LSTM(10, 5, batch_first=True, proj_size=4)
        self.cell = nt.LSTMCell(4, 4)

    def forward(self, x, lengths):
        y, (h, c) = self.plain(x)
        y, ragged_state = self.ragged(y, lengths=lengths)
        y, projected_state = self.projected(y, (h, ragged_state[1][:1]))
        return y, *ragged_state, *projected_state, *self.cell(y[:, 0], (h[0], c[0]))


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nt.LSTM(3, 4, 2, bidirectional=True)

    def forward(self, x, lengths):
        y, state = self.lstm(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(y)[0], *state


def batch(frames, *lengths):
    return torch.randn(len(lengths), frames, 3), torch.tensor(lengths)


def assert_runs_in_onnx_runtime(model, path, other, **options):
    names = ["x", "lengths"]
    torch.onnx.export(model.eval(), batch(3, 3, 2), path, input_names=names, **options)
    session = onnxruntime.InferenceSession(path)
    actual = session.run(
        None, {name: each.numpy() for name, each in zip(names, other, strict=True)}
    )
    torch.testing.assert_close([torch.from_numpy(each) for each in actual], model(*other))


@needs_newer_pytorch
def test_onnx_export(tmp_path):
    # PyTorch 2.13's exporter cannot keep T dynamic, for its own LSTM either.
    assert_runs_in_onnx_runtime(Model(), tmp_path / "model.onnx", batch(3, 0, 3), dynamo=True)


@pytest.mark.parametrize(("cls", "shortest"), [(Model, 0), (Packing, 1)])
def test_onnx_export_by_torchscript(cls, shortest, tmp_path):
    options = {"dynamo": False, "dynamic_axes": {"x": {0: "B", 1: "T"}, "lengths": {0: "B"}}}
    other = batch(9, 4, shortest, 9)
    assert_runs_in_onnx_runtime(cls(), tmp_path / "model.onnx", other, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_our_operators(strict):
    model, other = Model(), batch(3, 0, 3)
    program = torch.export.export(model, batch(3, 3, 2), strict=strict)
    assert sum("nativeops" in str(node.target) for node in program.graph.nodes) == 4
    torch.testing.assert_close(program.module()(*other), model(*other))


COMPILES = """
import sys, torch
import nativeops.torch as nt

ours, theirs, x = nt.LSTM(2, 2), torch.nn.LSTM(2, 2), torch.ones(1, 2)
ours(x)
assert "torch._dynamo" not in sys.modules
torch.compile(lambda x: ours(x), fullgraph=True, backend="eager")(x)
try:
    torch.compile(lambda x: theirs(x), fullgraph=True, backend="eager")(x)
except torch._dynamo.exc.Unsupported:
    print("refused")
"""


def test_a_compiler_that_is_imported_later_takes_our_lstm_alone():
    assert python("-c", COMPILES).stdout == "refused\n"


def test_a_compiler_that_was_imported_before_is_told_at_once():
    lstm, x = type("Other", (nn.LSTM,), {"forward": lambda _, x: 2 * x})(2, 2), torch.ones(1)
    compiled = torch.compile(lambda x: lstm(x), fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(x)
    allow_recurrent_module(type(lstm))
    assert compiled(x) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_trainable_lstm_passes_the_check_of_its_trace(batch_first):
    lstm, x = nt.LSTM(4, 5, batch_first=batch_first), torch.randn(3, 2, 4)
    results = [each(x)[0].sum() for each in (torch.jit.trace(lstm, x), lstm)]
    torch.testing.assert_close(*(torch.autograd.grad(each, lstm.weight_hh_l0) for each in results))
