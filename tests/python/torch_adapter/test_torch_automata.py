"""full_sum, viterbi and fast_baum_welch."""

import gc
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_helpers import assert_near, every_device, seeds, strict, twins

import nativeops
import nativeops.torch as nt
from float64 import as_costs, reference_probabilities
from nativeops._graphs import fsa as _fsa

FRAMES, LABELS, STATES = 7, 5, 4
kinds = st.sampled_from(["cost", "log_prob", "logits"])


def random_arrays(automata, device):
    count = 9 * automata
    sequence = torch.randperm(count) % automata
    ends = torch.randint(STATES, (2, count)) + STATES * sequence
    edges = torch.vstack([ends, torch.randint(LABELS, (count,)), sequence])
    states = torch.randint(STATES, (2, automata)) + STATES * torch.arange(automata)
    return edges.to(device), torch.randn(count).to(device), states.to(device)


@every_device
@pytest.mark.parametrize("wanted", ["scores", "weights", "both"])
@strict
@given(seeds, kinds, st.integers(1, 4), st.booleans())
def test_full_sum_agrees_with_float64(device, wanted, seed, kind, batch, shared):
    torch.manual_seed(seed)
    fsa = nativeops.Fsa(*random_arrays(1 if shared else batch, device))
    lengths = [FRAMES, *torch.randint(FRAMES + 1, (batch - 1,)).tolist()]
    scores, scores64 = twins(device, FRAMES, batch, LABELS)
    weights, weights64 = twins(device, len(fsa.weights))
    scores.requires_grad_(wanted != "weights")
    weights.requires_grad_(wanted != "scores")
    d_loss = torch.rand(batch) * torch.randint(-1, 2, (batch,))

    result = nt.full_sum(
        scores, fsa, lengths, kind=kind, weights=weights, zero_infinity=True, posteriors=True
    )
    result.loss.backward(d_loss.to(device))
    costs = as_costs(scores64, kind)
    total = reference_probabilities(costs, fsa, weights64, lengths)
    loss = -total.where(total > 0, 1).log()
    (posteriors,) = torch.autograd.grad(loss.sum(), costs, retain_graph=True)
    loss.backward(d_loss.double())

    assert result.status.tolist() == (total == 0).int().tolist()
    assert not result.posteriors.requires_grad
    assert_near(result.loss, loss)
    assert_near(result.posteriors, posteriors)
    if scores.requires_grad:
        assert_near(scores.grad, scores64.grad)
    if weights.requires_grad:
        assert_near(weights.grad, weights64.grad, atol=1e-5 * sum(lengths))


@every_device
@strict
@given(seeds, kinds)
def test_viterbi_and_baum_welch_agree_with_numpy(device, seed, kind):
    torch.manual_seed(seed)
    arrays = random_arrays(3, device)
    fsa, scores = nativeops.Fsa(*arrays), twins(device, FRAMES, 3, LABELS)[0]
    lengths = torch.randint(FRAMES + 1, (3,))
    mask = torch.arange(FRAMES)[:, None] < lengths
    values = scores.numpy(force=True)

    path = nt.viterbi(scores, fsa, lengths.to(device), kind=kind)
    expected = nativeops.viterbi(values, fsa, lengths.numpy(), kind=kind)
    for name, actual in path._asdict().items():
        assert_near(actual, torch.from_numpy(getattr(expected, name)))

    ours = nt.fast_baum_welch(scores, *arrays, mask.to(device), tdp_scale=0.5)
    plain = (fsa.edges, fsa.weights / 2, fsa.start_end_states)
    for actual, array in zip(
        ours, nativeops.fast_baum_welch(values, *plain, mask.numpy()), strict=True
    ):
        assert not actual.requires_grad
        assert_near(actual, torch.from_numpy(array), atol=1e-4)


@every_device
def test_an_fsa_is_prepared_once_and_lives_as_long_as_its_graph(device, monkeypatch):
    calls, prepare = [], _fsa.prepare
    monkeypatch.setattr(_fsa, "prepare", lambda *a: calls.append(1) or prepare(*a))
    fsa, scores = nativeops.hmm_fsa([[0, 1]], [2]), twins(device, 4, 1, 2)[0]
    token = fsa._token.tobytes()
    nt.viterbi(scores, fsa, kind="cost")
    loss = nt.full_sum_loss(scores, fsa, kind="cost")
    del fsa
    gc.collect()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_near(scores.grad.sum(), torch.tensor(8))
    assert len(calls) == 1
    assert token in _fsa.by_token
    del loss
    gc.collect()
    assert token not in _fsa.by_token


@every_device
def test_without_a_path_the_loss_is_infinite(device):
    scores = twins(device, 1, 1, 2)[0]
    loss = nt.full_sum_loss(scores, nativeops.hmm_fsa([[0, 1]], [2]), kind="logits")
    loss.backward()
    assert loss == math.inf
    assert not scores.grad.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scores": torch.zeros(4, 2, 3).double()}, TypeError, "scores has dtype"),
        ({"scores": np.zeros((4, 2, 3))}, TypeError, "scores must be a tensor"),
        ({"scores": torch.zeros(4, 2, 2)}, ValueError, "scores"),
        ({"scores": torch.zeros(4, 3, 3)}, ValueError, "fsa"),
        ({"fsa": None}, TypeError, "fsa must be"),
        ({"weights": torch.zeros(1)}, ValueError, "weights"),
        ({"weights": torch.zeros(8).double()}, TypeError, "weights has dtype"),
        ({"lengths": [1, 5]}, ValueError, r"lengths\[1\]"),
        ({"kind": None}, ValueError, "kind"),
    ],
)
@pytest.mark.parametrize("function", [nt.full_sum_loss, nt.viterbi])
def test_bad_arguments_are_named(function, change, error, message):
    fsa = nativeops.hmm_fsa([[0, 1], [2, 1]], [2, 2])
    with pytest.raises(error, match=message):
        function(**({"scores": torch.zeros(4, 2, 3), "fsa": fsa, "kind": "cost"} | change))
