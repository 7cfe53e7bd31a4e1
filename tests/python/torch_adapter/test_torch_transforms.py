"""Gradients where PyTorch batches, traces, offloads or recomputes a call."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_helpers import needs_newer_pytorch

import nativeops
import nativeops.torch as nt

W = torch.linspace(-0.5, 0.5, 4).view(1, 4)
TARGETS, LENGTHS = torch.tensor([[1, 2], [3, 1]]), torch.tensor([5, 3])
FSA = nativeops.ctc_fsa(TARGETS, [2, 2])

# Each takes (5, 2, 4) and returns one value per sequence.
FUNCTIONS = {
    "ctc": lambda x: nt.ctc_loss(x, TARGETS, LENGTHS, (2, 2), reduction="none", kind="logits"),
    "full_sum": lambda x: nt.full_sum_loss(x, FSA, LENGTHS, kind="logits"),
    "lstm": lambda x: nt.lstm2(x, W)[0].sum((0, 2)),
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript"
)
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*performance drop", "ignore:.*torch.jit", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture
def x():
    return torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()


def gradient(function, x):
    return torch.autograd.grad(function(x).square().sum(), x)[0]


@every_function
def test_vmap_over_tensors_that_need_a_gradient(function, x):
    mapped = torch.func.vmap(function)
    expected = gradient(lambda x: torch.stack([function(x), function(2 * x)]), x)
    torch.testing.assert_close(gradient(lambda x: mapped(torch.stack([x, 2 * x])), x), expected)


@every_function
def test_a_batched_backward(function, x):
    jacobian = torch.autograd.functional.jacobian
    torch.testing.assert_close(torch.func.jacrev(function)(x), jacobian(function, x))
    torch.testing.assert_close(jacobian(function, x, vectorize=True), jacobian(function, x))


@needs_torchscript
@every_function
@pytest.mark.parametrize("traced_with_grad", [False, True])
def test_a_trace_trains(function, x, traced_with_grad):
    with torch.set_grad_enabled(traced_with_grad):
        traced = torch.jit.trace(function, (3 * x).detach().requires_grad_())
    torch.testing.assert_close(gradient(traced, x), gradient(function, x))


def calls_ctc_loss(x, targets, lengths):
    return nt.ctc_loss(x, targets, lengths, lengths)


@needs_torchscript
@pytest.mark.parametrize(
    "scripted",
    [
        nt.LSTM(4, 2),
        torch.nn.Sequential(nt.LSTM(4, 2)),
        nt.LSTMCell(4, 2),
        nt.CTCLoss(),
        nt.lstm2,
        calls_ctc_loss,
    ],
)
def test_scripting_says_what_to_do(scripted):
    with pytest.raises(RuntimeError, match=r"use torch\.compile or torch\.jit\.trace"):
        torch.jit.script(scripted)


class SkipsTheLstm(torch.nn.Module):
    __jit_ignored_attributes__ = ("lstm",)

    def __init__(self):
        super().__init__()
        self.lstm = nt.LSTM(4, 2)

    def forward(self, x):
        return 2 * x


@needs_torchscript
def test_a_module_that_torchscript_skips_is_no_obstacle(x):
    assert torch.equal(torch.jit.script(SkipsTheLstm())(x), 2 * x)


@pytest.mark.parametrize("compiled", [False, True])
@needs_newer_pytorch
def test_per_sample_gradients_of_a_module(x, compiled):
    lstm = nt.LSTM(4, 6, bidirectional=True, proj_size=2)
    parameters = {name: each.detach() for name, each in lstm.named_parameters()}

    def loss(parameters, x, length, target):
        y = torch.func.functional_call(lstm, parameters, (x, None, length))[0]
        return nt.ctc_loss(y, target, length, (2,), kind="logits")

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 1, 0, 0))
    if compiled:
        per_sample = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    actual = per_sample(parameters, x.detach(), LENGTHS, TARGETS)
    for b in range(2):
        value = loss(dict(lstm.named_parameters()), x[:, b], LENGTHS[b], TARGETS[b])
        expected = torch.autograd.grad(value, list(lstm.parameters()))
        torch.testing.assert_close([each[b] for each in actual.values()], expected)


def test_weights_that_are_packed_inside_a_transform(x):
    def function(w):
        return nt.lstm2(x, nt.pack_lstm_weights(w))[0]

    actual = torch.func.grad(lambda w: function(w).square().sum())(W)
    torch.testing.assert_close(actual, gradient(function, W.clone().requires_grad_()))


def test_offloading_saved_tensors_keeps_the_automata(x):
    def loss(weights):
        value = nt.full_sum_loss(
            x, nativeops.ctc_fsa(TARGETS, [2, 2]), kind="cost", weights=weights
        )
        gc.collect()
        return value

    weights = torch.zeros(len(FSA.weights), requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        offloaded = gradient(loss, weights)
    torch.testing.assert_close(offloaded, gradient(loss, weights))


@every_function
def test_recording_may_start_between_a_checkpoint_and_its_backward(function, x, tmp_path):
    loss = checkpoint(function, x, use_reentrant=False).square().sum()
    with nativeops.record(tmp_path):
        loss.backward()
    torch.testing.assert_close(x.grad, gradient(function, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_cannot_lose_the_mask_of_packed_weights(x, reentrant):
    lstm = nt.LSTM(4, 8, rec_weight_dropout=0.5)

    def plain(x):
        return lstm(x)[0]

    with lstm.packed_weights():
        expected = gradient(plain, x)
        inside, outside = (checkpoint(plain, x, use_reentrant=reentrant) for _ in range(2))
        inside.square().sum().backward()
    torch.testing.assert_close(x.grad, expected)
    with pytest.raises(RuntimeError, match="inside the block"):
        outside.sum().backward()
    checkpoint(plain, x, use_reentrant=reentrant).sum().backward()
