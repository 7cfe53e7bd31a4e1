"""packed_weights() where a hook or a parametrisation computes the weights."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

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
