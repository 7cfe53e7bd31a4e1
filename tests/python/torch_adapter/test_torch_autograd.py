"""The operations under autograd, torch.func, checkpointing and autocast."""

import math

import pytest
import torch
from torch import func
from torch.utils.checkpoint import checkpoint
from torch_helpers import every_device
from torch_losses import (
    FSA,
    LENGTHS,
    LOSSES,
    ROUNDING,
    TARGETS,
    every_loss,
    joiner_like,
    leaf,
    rows_like,
    value_and_gradient,
)

import nativeops
import nativeops.torch as nt
from nativeops._core import calls as call_layer


@every_device
@every_loss
def test_backward_repeats_scales_and_accumulates(device, loss_of):
    x = leaf(device)
    once = value_and_gradient(loss_of, x)[1]
    assert once.any()
    loss = loss_of(x)
    loss.backward(retain_graph=True)
    x.grad *= 10
    (2 * loss).backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 13 * once)
    torch.testing.assert_close(value_and_gradient(lambda x: -3 * loss_of(x), x)[1], -3 * once)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("name", ["ctc", "full_sum"])
@pytest.mark.parametrize("factor", [1, 0.5])
def test_the_gradient_of_forward_becomes_grad_without_a_copy(name, factor, monkeypatch):
    written, run = [], call_layer.run

    def spy(*arguments):
        outputs = run(*arguments)
        written.append(outputs["d_scores"].data_ptr())
        return outputs

    monkeypatch.setattr(call_layer, "run", spy)
    x = leaf()
    (factor * LOSSES[name](x)).backward()
    assert written == [x.grad.data_ptr()]


@every_loss
def test_second_derivatives_are_an_error(loss_of):
    x = leaf()
    (gradient,) = torch.autograd.grad(loss_of(x), x, create_graph=True)
    torch.testing.assert_close(gradient, value_and_gradient(loss_of, x)[1])
    with pytest.raises(NotImplementedError, match="first derivatives"):
        gradient.sum().backward()


@every_device
@pytest.mark.parametrize("loss_of", (LOSSES | ROUNDING).values(), ids=LOSSES | ROUNDING)
@pytest.mark.filterwarnings("ignore:.*performance drop")
def test_function_transforms_give_autograds_gradient(device, loss_of):
    x = leaf(device).detach()
    both = torch.stack([x, x.flip(0)])
    expected = torch.stack(
        [value_and_gradient(loss_of, each.clone().requires_grad_())[1] for each in both]
    )
    assert not torch.allclose(*expected)
    torch.testing.assert_close(func.grad(loss_of)(x), expected[0])
    torch.testing.assert_close(func.jacrev(loss_of)(x), expected[0])
    torch.testing.assert_close(func.vmap(func.grad(loss_of))(both), expected)
    torch.testing.assert_close(func.grad(lambda x: func.vmap(loss_of)(x).sum())(both), expected)
    _, pull_back = func.vjp(loss_of, x)
    for factor, tracked in [(2.0, False), (-4.0, True)]:
        with torch.set_grad_enabled(tracked):
            (actual,) = pull_back(torch.tensor(factor, device=device))
        torch.testing.assert_close(actual, factor * expected[0])


@every_loss
def test_autograd_and_outer_transforms_see_through_a_transform(loss_of):
    def value(x):
        return func.grad_and_value(loss_of)(x)[1]

    x = leaf()
    expected = value_and_gradient(loss_of, x)[1]
    torch.testing.assert_close(value_and_gradient(value, x)[1], expected)
    torch.testing.assert_close(func.grad(value)(x), expected)


@every_loss
@pytest.mark.filterwarnings("ignore:.*performance drop", "ignore:.*torch.jit")
def test_other_transforms_are_an_error_not_a_zero(loss_of):
    x = leaf().detach()
    for function in (loss_of, func.grad(loss_of)):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            func.jvp(function, (x,), (x,))
    with pytest.raises(NotImplementedError, match="first derivatives"):
        func.jacrev(func.grad(loss_of))(x)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        func.grad(loss_of)(leaf()).sum().backward()


@every_loss
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_inference_modes(loss_of, reentrant):
    x = leaf()
    value, gradient = value_and_gradient(loss_of, x)
    checkpoint(loss_of, x, use_reentrant=reentrant).backward()
    torch.testing.assert_close(x.grad, gradient)
    with torch.inference_mode():
        torch.testing.assert_close(loss_of(x), value)


@every_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast_compute_in_float32(device, dtype):
    lstm = nt.LSTM(4, 4, device=device, dtype=dtype)
    x = leaf(device).detach().to(dtype).requires_grad_()
    rounded, state = lstm(x)
    assert rounded.dtype == state[0].dtype == state[1].dtype == dtype

    def model(x):
        return LOSSES["ctc"](lstm(x)[0]) + LOSSES["full_sum"](x.float())

    with torch.autocast(device, dtype):
        loss, gradient = value_and_gradient(model, x)
    lstm.float()
    exact = x.detach().float().requires_grad_()
    expected = value_and_gradient(model, exact)
    assert torch.equal(rounded, lstm(exact)[0].to(dtype))
    torch.testing.assert_close(loss, expected[0], atol=1e-6, rtol=0)
    torch.testing.assert_close(gradient, expected[1].to(dtype), atol=1e-2, rtol=0)
    assert torch.equal(LOSSES["ctc"](x), LOSSES["ctc"](exact))


@every_loss
def test_an_undefined_gradient_reaches_a_hook_as_zeros(loss_of):
    class Undefined(torch.autograd.Function):
        forward = staticmethod(lambda _, loss: loss.clone())
        backward = staticmethod(lambda *_: None)

    x, seen = leaf(), []
    x.register_hook(seen.append)
    Undefined.apply(loss_of(x)).backward()
    torch.testing.assert_close(seen, [torch.zeros_like(x)])


def test_a_nan_reaches_parameters_that_all_sequences_share():
    x, weights = leaf().detach(), torch.zeros(FSA.num_edges, requires_grad=True)
    encoder, predictor, weight, bias = (each.clone() for each in joiner_like(x))
    encoder[1, 2, 0] = x[2, 1] = math.nan
    for reduction in ("sum", "none"):
        parameters = weight.requires_grad_(), bias.requires_grad_()
        loss = nt.joint_rnnt_loss(
            encoder, predictor, *parameters, TARGETS, LENGTHS, None, 0, reduction
        )
        assert all(each.isnan().all() for each in torch.autograd.grad(loss.sum(), parameters))
    nt.full_sum_loss(x, FSA, LENGTHS, kind="cost", weights=weights).sum().backward()
    assert weights.grad.isnan().tolist() == (FSA.edges[3] == 1).tolist()


def test_a_value_that_needs_a_gradient_is_not_copied_without_a_word():
    weights = torch.zeros(FSA.num_edges, requires_grad=True)
    makers = [
        lambda w: nativeops.Fsa(FSA.edges, w, FSA.start_end_states),
        lambda w: nativeops.Fsa(FSA.edges, list(w), FSA.start_end_states),
        lambda w: nativeops.hmm_fsa([[1]], None, loop=w[0]),
        lambda w: nativeops.lexicon_fsa([["a"]], {"a": [[1]]}, forward=w[0]),
    ]
    for make in makers:
        with pytest.raises(
            ValueError, match=r"needs a gradient.*give them to full_sum as weights="
        ):
            make(weights)
        assert not make(weights.detach()).weights.any()
    with torch.no_grad():
        assert makers[0](weights).num_edges == FSA.num_edges
    with pytest.raises(ValueError, match="delay_penalty needs a gradient"):
        nt.rnnt_loss(rows_like(leaf()), TARGETS, None, None, 0, delay_penalty=weights[0])
    nt.full_sum_loss(leaf(), FSA, kind="cost", weights=list(weights)).sum().backward()
    assert weights.grad.all()


def test_gradients_of_zeros_that_have_no_memory():
    """sgn gives those, and a slice of one has neither memory nor a null address."""
    lstm, x = nt.LSTM(4, 5, 2, bidirectional=True), leaf()
    y, (h, _) = lstm(x)
    losses = nt.ctc_loss(x, TARGETS, LENGTHS, (2, 1), reduction="none")
    (y.sgn().sum() + h.sgn().sum() + torch.cat([torch.ones(2), losses]).sgn().sum()).backward()
    assert not any(each.grad.any() for each in (x, *lstm.parameters()))


@every_loss
def test_functionalize(loss_of):
    x = leaf().detach()
    torch.testing.assert_close(func.functionalize(loss_of)(x), loss_of(x))
