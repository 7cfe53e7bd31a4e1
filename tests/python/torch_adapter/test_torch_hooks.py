"""packed_weights() where a hook or a parametrisation computes the weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import nativeops.torch as nt

NAME = "weight_hh_l0"
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:RNN module weights")


def clamp_in_place(lstm):
    def hook(module, _):
        module.weight_hh_l0.data.clamp_(-0.1, 0.1)

    lstm.register_forward_pre_hook(hook)


CHANGES = {
    "weight_norm": lambda lstm: nn.utils.weight_norm(lstm, NAME),
    "spectral_norm": lambda lstm: nn.utils.spectral_norm(lstm, NAME),
    "prune": lambda lstm: prune.l1_unstructured(lstm, NAME, 0.5),
    "prune_bias": lambda lstm: prune.l1_unstructured(lstm, "bias_ih_l0", 0.5),
    "parametrisation": lambda lstm: parametrizations.weight_norm(lstm, NAME),
    "in_place": clamp_in_place,
}


def decode(lstm, x):
    state, outputs = None, []
    for frame in x.split(1):
        y, state = lstm(frame, state)
        outputs.append(y)
    return torch.cat(outputs)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_loading_and_training_give_pytorchs_results(change):
    torch.manual_seed(0)
    ours, theirs, x = nt.LSTM(3, 5), nn.LSTM(3, 5), torch.randn(4, 2, 3)
    change(ours)
    change(theirs)
    ours.load_state_dict(theirs.state_dict())
    optimiser = torch.optim.SGD([*ours.parameters(), *theirs.parameters()], lr=0.5)
    for _ in range(3):
        with ours.packed_weights():
            y = decode(ours, x)
        expected = decode(theirs, x)
        torch.testing.assert_close(y, expected)
        optimiser.zero_grad()
        (y.sum() + expected.sum()).backward()
        optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_weight_that_a_wrapper_sets_before_each_call():
    lstm, x = nt.LSTM(3, 5), torch.randn(4, 2, 3)
    raw = lstm.weight_hh_l0
    del lstm.weight_hh_l0
    lstm.weight_hh_l0 = 0 * raw
    with lstm.packed_weights():
        lstm.weight_hh_l0 = 2 * raw
        y = lstm(x)[0]
    torch.testing.assert_close(y, lstm(x)[0])


def test_one_dropout_mask_serves_a_block_with_hooks_too():
    lstm, x = nt.LSTM(3, 5, 2, rec_weight_dropout=0.5), torch.randn(4, 2, 3)
    nn.utils.weight_norm(lstm, NAME)
    with lstm.packed_weights():
        y = lstm(x)[0]
        torch.testing.assert_close(decode(lstm, x), y)
    assert not torch.allclose(lstm.eval()(x)[0], y)


def test_a_hook_that_runs_after_each_call():
    lstm, x = nt.LSTM(3, 5), torch.randn(4, 2, 3)
    lstm.register_forward_hook(lambda module, *_: (module.weight_hh_l0.data.mul_(0.5), None)[1])
    twin = copy.deepcopy(lstm)
    with lstm.packed_weights():
        torch.testing.assert_close(decode(lstm, x), decode(twin, x))


def test_a_hook_that_comes_and_goes_inside_the_block():
    lstm, x = nt.LSTM(3, 5), torch.randn(4, 2, 3)
    with lstm.packed_weights():
        prune.l1_unstructured(lstm, NAME, 0.5)
        pruned = lstm(x)[0]
        prune.remove(lstm, NAME)
        torch.testing.assert_close(lstm(x)[0], pruned)


@pytest.mark.parametrize("change", [lambda lstm: lstm, CHANGES["parametrisation"]])
def test_functional_call_inside_the_block(change):
    lstm, x = change(nt.LSTM(3, 5)), torch.randn(4, 2, 3)
    others = {name: 2 * value for name, value in lstm.named_parameters()}
    expected, own = torch.func.functional_call(lstm, others, x)[0], lstm(x)[0]
    with lstm.packed_weights():
        torch.testing.assert_close(torch.func.functional_call(lstm, others, x)[0], expected)
        torch.testing.assert_close(lstm(x)[0], own)


def test_a_parametrisation_is_evaluated_once_for_a_block():
    lstm, counter, calls = nt.LSTM(3, 5, rec_weight_dropout=0.5), nn.Identity(), []
    parametrize.register_parametrization(lstm, NAME, counter)
    counter.register_forward_hook(lambda *_: calls.append(1))
    with lstm.packed_weights():
        decode(lstm, torch.randn(4, 2, 3))
    assert len(calls) == 1
