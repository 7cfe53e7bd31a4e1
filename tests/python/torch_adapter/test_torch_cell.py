"""nativeops.torch.LSTMCell against torch.nn.LSTMCell in float64."""

import pytest
import torch
from torch import nn
from torch_helpers import assert_relative, backward_both, every_device, twins

import nativeops
import nativeops.torch as nt


@every_device
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
@pytest.mark.parametrize("with_state", [False, True])
def test_three_steps_agree_with_pytorch(device, bias, batch, with_state):
    torch.manual_seed(0)
    theirs, ours = nn.LSTMCell(5, 19, bias), nt.LSTMCell(5, 19, bias, device)
    ours.load_state_dict(theirs.state_dict())
    theirs.double()
    leaves = [twins(device, 3, *batch, 5)]
    leaves += [twins(device, *batch, 19) for _ in range(2 * with_state)]

    def run(cell, x, *state):
        for frame in x:
            state = cell(frame, state or None)
        return state

    mine, others = zip(*leaves, strict=True)
    actual, expected = run(ours, *mine), run(theirs, *others)
    backward_both(actual, expected)
    for pair in zip(actual, expected, strict=True):
        assert_relative(*pair)
    for one, other in [*leaves, *zip(ours.parameters(), theirs.parameters(), strict=True)]:
        assert_relative(one.grad, other.grad)


def test_runs_in_our_kernels_compiled_and_in_half_precision():
    cell, x = nt.LSTMCell(3, 4), torch.randn(2, 3)
    with nativeops.checked(), pytest.raises(nativeops.NotFiniteError):
        cell(x * torch.nan)
    compiled = torch.compile(cell, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, cell(x)), cell(x, cell(x)))
    assert [each.dtype for each in cell.bfloat16()(x.bfloat16())] == [torch.bfloat16] * 2


def test_the_state_may_be_changed_in_place():
    cell = nt.LSTMCell(3, 4)
    h, c = cell(torch.randn(2, 3))
    (h.zero_() + c.zero_()).sum().backward()
    assert not cell.weight_ih.grad.any()


def test_bad_input_is_named():
    cell, x, state = nt.LSTMCell(3, 4), torch.zeros(2, 3), torch.zeros(2, 4)
    for arguments, message in [
        ((x.double(),), "input has dtype torch.float64"),
        ((x.tolist(),), "input must be a tensor"),
        ((x[:, :2],), "input_size is 3"),
        ((x[None],), r"input has shape \(1, 2, 3\)"),
        ((x, state), "hx must be a pair"),
        ((x, (state, state[:1])), r"hx\[1\] has shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            cell(*arguments)


def test_the_state_is_no_view():
    cell, x = nt.LSTMCell(3, 4), torch.randn(2, 3)
    h, _ = cell(x)
    assert not h.detach_().requires_grad
    for _ in range(4):  # before a plan, and by one
        with torch.no_grad():
            h, _ = cell(x)
        h += cell.bias_ih[:4]
        assert h.requires_grad


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_parametrisation_is_evaluated_once_a_call(mode):
    cell, calls = nt.LSTMCell(3, 4), []
    counter = torch.nn.Identity()
    torch.nn.utils.parametrize.register_parametrization(cell, "weight_hh", counter)
    counter.register_forward_hook(lambda *_: calls.append(1))
    with mode():
        cell(torch.ones(2, 3))
    assert len(calls) == 1
