"""ctc_loss against torch.nn.functional.ctc_loss in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch_helpers import assert_near, backward_both, every_device, seeds, strict, twins

import nativeops
import nativeops.torch as nt
from float64 import reference_probabilities


@every_device
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("form", ["padded", "concatenated", "tuples", "unbatched"])
@strict
@given(seed=seeds, kind=st.sampled_from(["log_prob", "cost", "logits"]), data=st.data())
def test_agrees_with_pytorch(device, reduction, form, seed, kind, data):
    torch.manual_seed(seed)
    frames, batch, length = (data.draw(st.integers(1, top)) for top in (30, 4, 9))
    batch = 1 if form == "unbatched" else batch
    labels = data.draw(st.integers(2, 20))
    blank = data.draw(st.integers(0, labels - 1))
    targets = (blank + torch.randint(1, labels, (batch, length))) % labels
    lengths, target_lens = (
        torch.randint(1, frames + 1, (batch,)),
        torch.randint(length + 1, (batch,)),
    )
    x, x64 = twins(device, batch, frames, labels)
    logits, logits64 = x.transpose(0, 1), x64.transpose(0, 1)
    if form != "padded":
        targets = targets[torch.arange(length) < target_lens[:, None]]
    if form == "tuples":
        lengths, target_lens = tuple(lengths.tolist()), tuple(target_lens.tolist())
    if form == "unbatched":
        logits, logits64, lengths, target_lens = x[0], x64[0], lengths[0], target_lens[0]
    scores = {"logits": logits, "log_prob": logits.log_softmax(-1), "cost": -logits.log_softmax(-1)}
    rest = (lengths, target_lens, blank, reduction, True)

    ours = nt.ctc_loss(scores[kind], targets.to(device), *rest, kind=kind)
    theirs = functional.ctc_loss(logits64.log_softmax(-1), targets, *rest)
    assert_near(ours, theirs)
    if data.draw(st.booleans()):
        backward_both([ours], [theirs])
    else:
        torch.autograd.backward([ours.sum(), theirs.sum()])
    assert_near(x.grad, x64.grad)


@every_device
@pytest.mark.parametrize("label_loop", [True, False])
def test_gradient_is_true_for_unnormalised_scores(device, label_loop):
    scores, scores64 = twins(device, 3, 1, 3)
    fsa = nativeops.ctc_fsa([[1]], [1], label_loop=label_loop)
    nt.ctc_loss(scores, [[1]], [3], [1], label_loop=label_loop).backward()
    (-reference_probabilities(-scores64, fsa, 0, [3]).log()).backward()
    assert_near(scores.grad, scores64.grad)
    assert not scores.grad[..., 2].any()


@every_device
def test_no_path_and_padding_give_exact_zeros_whatever_comes_in(device):
    values = torch.randn(3, 3, 4, device=device)
    values[2, 1] = values[0, 2, 0] = math.nan
    for incoming in ([1, 2, 0], [math.inf, math.nan, 0]):
        logits = values.clone().requires_grad_()
        arguments = ([[1, 1], [2, 0], [3, 0]], [2, 2, 3], [2, 1, 1])
        loss = nt.ctc_loss(logits, *arguments, reduction="none", kind="logits")
        loss.backward(torch.tensor(incoming, dtype=loss.dtype, device=device))
        assert loss[0] == math.inf
        assert loss[2].isnan()
        assert not logits.grad[:, ::2].any()
        assert not logits.grad[2].any()
        assert logits.grad[:2, 1].all()


def test_padding_of_targets_may_hold_anything():
    scores = torch.randn(4, 1, 3)
    expected = nt.ctc_loss(scores, [[2]], [4], [1])
    for padding in (-100, 2**40, math.nan):
        assert nt.CTCLoss()(scores, [[2, padding]], [4], [1]) == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"log_probs": torch.zeros(5, 2, 6).double()}, TypeError, "log_probs has dtype"),
        ({"log_probs": torch.zeros(5)}, ValueError, "log_probs must have 3"),
        ({"targets": [[1, 6], [1, 2]]}, ValueError, r"targets\[0, 1\]"),
        ({"targets": [[1, 2], [0, 2]]}, ValueError, r"targets\[1, 0\]"),
        ({"targets": [[1, 2**32 + 1], [1, 2]]}, ValueError, r"targets\[0, 1\].*int32"),
        ({"targets": [1, 2, 3]}, ValueError, "3 labels, but target_lengths adds up to 4"),
        ({"targets": [1, 2], "target_lengths": [3, -1]}, ValueError, r"target_lengths\[0\]"),
        ({"input_lengths": [5, -1]}, ValueError, r"input_lengths\[1\]"),
        ({"input_lengths": [5]}, ValueError, "input_lengths has shape"),
        ({"input_lengths": None}, TypeError, "input_lengths"),
        ({"target_lengths": [2, 3]}, ValueError, r"target_lengths\[1\]"),
        ({"target_lengths": [2]}, ValueError, "target_lengths has 1"),
        ({"blank": 6}, ValueError, "blank"),
        ({"reduction": "max"}, ValueError, "reduction"),
        ({"kind": "prob"}, ValueError, "kind"),
        ({"max_scratch_bytes": 1}, ValueError, "max_scratch_bytes"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {
        "log_probs": torch.zeros(5, 2, 6),
        "targets": [[1, 2], [3, 4]],
        "input_lengths": [5, 5],
        "target_lengths": [2, 2],
    }
    with pytest.raises(error, match=message):
        nt.ctc_loss(**(arguments | change))
