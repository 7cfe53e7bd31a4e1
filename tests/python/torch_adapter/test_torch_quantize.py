"""quantize, and weights that are packed as float16 and int8."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import nativeops
import nativeops.torch as nt

# The least error shows that the weights really are rounded.
BOUNDS = {"float32": (0, 1e-5), "float16": (1e-5, 1e-3), "int8": (5e-4, 1.5e-2)}
every_precision = pytest.mark.parametrize("precision", BOUNDS)
NO_GRADIENT = "packed for inference, and has no gradient"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Linear(12, 12), nn.Linear(24, 3)
        self.lstm = nn.LSTM(12, 16, 2, dropout=0.5, bidirectional=True)
        self.cell = nt.LSTMCell(32, 24)

    def forward(self, x):
        return self.head(self.cell(self.lstm(self.front(x))[0][-1])[0])


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(9, 3, 12)


def assert_error(actual, expected, precision):
    least, most = BOUNDS[precision]
    assert least <= (actual - expected).norm() / expected.norm() <= most


@every_precision
@pytest.mark.parametrize("cls", [nn.LSTM, nt.LSTM])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}, {"proj_size": 20}]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_keeps_the_bound(x, precision, cls, options):
    original, lengths = cls(12, 32, **options), [4, 9, 1]
    quantized = nt.quantize(original, precision)
    assert (type(original), original.training, quantized.training) == (cls, True, False)
    assert f"precision={quantized.precision!r}" in repr(quantized)
    state = original(x)[1]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    (y, (_, c)), expected = quantized(packed, state), original(packed, state)
    assert_error(y.data, expected[0].data, precision)
    assert_error(c, expected[1][1], precision)
    assert torch.equal(quantized(x, state, lengths)[0], pad_packed_sequence(y)[0])


@every_precision
def test_a_cell_keeps_the_bound_frame_by_frame(x, precision):
    original = nn.LSTMCell(12, 32)
    quantized, actual, expected = nt.quantize(original, precision), None, None
    with torch.inference_mode():
        for frame in x:
            actual, expected = quantized(frame, actual), original(frame, expected)
    assert_error(actual[0], expected[0], precision)


@every_precision
def test_backward_is_an_error_where_it_reaches_the_weights(x, precision):
    model = nt.quantize(Model(), precision)
    for module, given in [(model.lstm, x), (model.cell, torch.randn(3, 32))]:
        with pytest.raises(RuntimeError, match=f"{precision} weights that are {NO_GRADIENT}"):
            module(given)[0].sum().backward()
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.func.grad(lambda given: torch.func.functional_call(model, given, x).sum())(
            dict(model.named_parameters())
        )
    model.requires_grad_(False)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        torch.func.grad(lambda x: model(x).sum())(x)
    model.head.requires_grad_()
    model(x).sum().backward()
    assert model.head.bias.grad.tolist() == [3, 3, 3]


def saved_and_loaded(model, **options):
    torch.save(model, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_copies_give_the_same_bits(x):
    model = nt.quantize(Model())
    expected = model(x)
    with torch.inference_mode():
        copies = [nt.quantize(model), saved_and_loaded(model)]
    copies += [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    copies += [saved_and_loaded(model, _use_new_zipfile_serialization=False)]
    copies += [torch.fx.symbolic_trace(model)]
    with torch.no_grad():
        assert all(torch.equal(each(x), expected) for each in copies)


def test_the_packed_weights_follow_the_parameters(x):
    first, second = Model().eval(), Model()
    model, expected = nt.quantize(first), nt.quantize(second)(x)
    torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)
    before = model(x)
    assert torch.equal(torch.func.functional_call(model, second.state_dict(), x), expected)
    assert torch.equal(model(x), before)
    with torch.no_grad():
        for mine, other in zip(model.parameters(), second.parameters(), strict=True):
            mine.copy_(other)
    assert torch.equal(model(x), expected)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    model.load_state_dict(first.state_dict())
    y = compiled(x)
    assert torch.equal(y, before)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        y.sum().backward()
    assert b"nativeops" not in pickle.dumps(nt.restore(model).lstm)
    torch.testing.assert_close(model(x), first(x))


@pytest.mark.parametrize("cls", [nn.LSTM, nt.LSTM])
def test_computed_weights(x, cls):
    original = parametrizations.weight_norm(cls(12, 32), "weight_hh_l0")
    expected = original(x)[0]
    quantized = nt.quantize(original)
    assert quantized.state_dict().keys() == cls(12, 32).state_dict().keys()
    assert_error(quantized(x)[0], expected, "int8")
    assert torch.equal(original(x)[0], expected)

    pruned = prune.l1_unstructured(cls(12, 32), "weight_ih_l0", 0.5)
    with pytest.raises(ValueError, match=r"model.weight_ih_l0 is set from outside.*prune.remove"):
        nt.quantize(pruned)


def test_what_cannot_be_served_is_named():
    for attempt, message in [
        (lambda: nt.quantize(Model(), "int4"), "precision must be one of"),
        (lambda: nt.quantize(Model().state_dict()), "model must be a torch.nn.Module"),
        (lambda: nt.quantize(Model().double()), "weight_ih_l0 has dtype torch.float64"),
        (lambda: nt.quantize(Model().to("meta")), "int8 run on the CPU only"),
        (lambda: nt.quantize(Model()).to("meta"), "int8 run on the CPU only"),
        (
            lambda: nt.pack_lstm_weights(torch.ones(1, 4, device="meta"), precision="float16"),
            "float16 run on the CPU only",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            attempt()


def test_a_recording_replays_in_its_precision(x, tmp_path):
    model = nt.quantize(Model())
    with nativeops.record(tmp_path):
        model(x)
    assert [(each.outcome, each.difference) for each in nativeops.replay(tmp_path)] == [
        ("agrees", 0)
    ] * 5


@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_packed_weights_for_the_function(x, precision):
    lstm = nn.LSTM(12, 32, bias=False)
    w, w_in = lstm.weight_hh_l0.T, lstm.weight_ih_l0.T
    packed = nt.pack_lstm_weights(w, w_in=w_in, gate_order="ifgo", precision=precision)
    y = nt.lstm2(x, packed)[0]
    assert_error(y, lstm(x)[0], precision)
    assert torch.equal(nt.lstm2(x, pickle.loads(pickle.dumps(packed)))[0], y)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        y.sum().backward()


def test_a_fresh_copy_can_be_traced():
    lstm, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    small = nt.quantize(lstm)
    with torch.no_grad():
        graph = make_fx(lambda x: small(x)[0])(x)
        assert torch.equal(graph(x), small(x)[0])


def test_a_refused_conversion_changes_nothing():
    small = nt.quantize(nn.LSTM(3, 4))
    with pytest.raises(TypeError, match="float64"):
        small.double()
    assert small.weight_hh_l0.dtype is torch.float32


def test_a_model_without_an_lstm_gets_a_warning():
    with pytest.warns(UserWarning, match="no LSTM"):
        nt.quantize(nn.Linear(2, 2))
