"""A call that bypasses the dispatcher behaves as the operator does."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import every_device

import nativeops
import nativeops.torch as nt

WARM = range(3)


class Dispatching(TorchDispatchMode):
    """Makes every call go through the dispatcher, and counts those of our operators."""

    count = 0

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        self.count += function.namespace == "nativeops"
        return function(*arguments, **keywords or {})


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True, equal_nan=True)


def with_gradients(outputs, leaves):
    if not torch.is_grad_enabled():
        return outputs
    incoming = [torch.randn_like(each) for each in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, incoming)


def lstm(device, lengths=None, **options):
    module = nt.LSTM(3, 5, device=device, **options)
    x = torch.randn(4, 4, 3, device=device, requires_grad=True)
    y, state = module(x, module(x.flip(0))[1], lengths and torch.randint(5, (4,), dtype=lengths))
    return with_gradients((y, *state), [x, *module.parameters()])


def cell(device, *batch):
    module = nt.LSTMCell(3, 5, device=device)
    x = torch.randn(*batch, 3, device=device, requires_grad=True)
    return with_gradients(module(x, module(-x)), [x, *module.parameters()])


def ctc(device, reduction, dtype=torch.float32):
    x = torch.randn(3, 9, 6, device=device, dtype=dtype, requires_grad=True)
    rest = torch.randint(1, 6, (3, 3)), torch.randint(6, 10, (3,)), torch.randint(4, (3,))
    loss = nt.ctc_loss(x.transpose(0, 1), *rest, reduction=reduction, kind="logits")
    return with_gradients([loss], [x])


def transducer(device):
    x = torch.randn(2, 5, 4, 6, device=device, requires_grad=True)
    rest = torch.randint(5, (2, 3)), torch.randint(1, 6, (2,)), torch.randint(4, (2,))
    return with_gradients([nt.rnnt_loss(x, *rest)], [x])


CALLS = {
    "lstm": lstm,
    "deep": lambda device: lstm(device, num_layers=2, bidirectional=True, batch_first=True),
    "projected": lambda device: lstm(device, torch.int32, proj_size=2, bidirectional=True),
    "lowmem": lambda device: lstm(device, torch.int64, variant="lowmem", bias=False),
    "cell": lambda device: cell(device, 2),
    "unbatched cell": cell,
    "ctc": lambda device: ctc(device, "none"),
    "ctc mean": lambda device: ctc(device, "mean"),
    "ctc bfloat16": lambda device: ctc(device, "mean", torch.bfloat16),
    "transducer": transducer,
}


@every_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_gives_the_operators_bits(device, call, mode):
    def results():
        torch.manual_seed(0)
        with mode():
            return [call(device) for _ in WARM]

    with Dispatching() as watcher:
        expected = results()
    assert_same(results(), expected)
    assert watcher.count


@pytest.fixture
def warm():
    """A frozen cell that has run before, its twin in PyTorch, and their arguments."""
    ours = nt.LSTMCell(4, 4).requires_grad_(False)
    x, h, c = torch.randn(3, 4, 4)
    ours(x, (h, c))

    def theirs(x, hx):
        return torch.lstm_cell(x, hx, ours.weight_ih, ours.weight_hh, ours.bias_ih, ours.bias_hh)

    return ours, theirs, x, h, c


def test_other_tensors_of_the_same_shape(warm):
    ours, theirs, x, h, c = warm
    zero = torch._efficientzerotensor(4, 4)
    for state in [(h.T, c), (h[:1].expand(4, 4), c), (torch._neg_view(h), c), (zero, c), (h, h)]:
        for _ in WARM:
            torch.testing.assert_close(ours(x, state), theirs(x, state))
    torch.testing.assert_close(ours(x, (h, c)), theirs(x, (h, c)))
    for _ in WARM:
        assert ours(x.bfloat16(), (h, c))[0].dtype is torch.bfloat16
    with torch.autocast("cpu"):
        assert ours(x.bfloat16(), (h, c))[0].dtype is torch.float32


def test_changed_parameters_are_read(warm):
    ours, theirs, x, h, c = warm
    for change in (
        lambda: ours.weight_hh.data.mul_(2),
        lambda: ours.bias_hh.add_(1),
        lambda: setattr(ours.weight_ih, "data", torch.randn(4, 16).T),
        lambda: setattr(ours, "weight_hh", nn.Parameter(torch.randn(16, 4), False)),
        lambda: setattr(ours, "bias_ih", None),
    ):
        change()
        torch.testing.assert_close(ours(x, (h, c)), theirs(x, (h, c)))


def test_gradients_and_transforms_are_not_lost(warm):
    ours, theirs, x, h, c = warm

    def results(module):
        def run(h):
            return module(x, (h, c))[0].sum()

        leaf = h.clone().requires_grad_()
        tangent = torch.func.jvp(run, (h,), (c,))
        return torch.autograd.grad(run(leaf), leaf), torch.func.grad(run)(h), tangent

    torch.testing.assert_close(results(ours), results(theirs))


@pytest.mark.filterwarnings("ignore")  # torch.jit is deprecated, and warns of our shape checks
def test_whoever_watches_sees_the_operator(warm, tmp_path):
    ours, _, x, h, c = warm
    seen = []

    def watch(function, arguments, keywords):
        seen.append(str(function))
        return function(*arguments, **keywords or {})

    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
            return watch(function, arguments, keywords)

    class Function(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            return watch(function, arguments, keywords)

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, arguments, keywords)

    plain = contextlib.nullcontext()
    for mode, given in [(Dispatch(), x), (Function(), x), (plain, x.as_subclass(Subclass))]:
        seen.clear()
        with mode:
            for _ in WARM:
                ours(given, (h, c))
        assert seen.count("nativeops.lstm.default") == len(WARM)
    with torch.autograd.profiler.profile() as profile:
        ours(x, (h, c))
    assert "nativeops::lstm" in [event.name for event in profile.function_events]
    if hasattr(torch.jit, "trace"):
        assert "nativeops::lstm" in str(torch.jit.trace(ours, (x, (h, c))).graph)
    with nativeops.record(tmp_path) as recording:
        ours(x, (h, c))
    assert recording.calls == 1


def test_bad_input_has_its_error_after_good_calls(warm):
    ours, _, x, h, c = warm
    with pytest.raises(ValueError, match=r"hx\[1\] has shape"):
        ours(x, (h, c[:1]))
    with pytest.raises(TypeError, match=r"hx\[0\] has dtype torch.int32"):
        ours(x, (h.int(), c))
    with pytest.raises(ValueError, match=r"hx\[0\] is on meta"):
        ours(x, (h.to("meta"), c))
    with nativeops.checked(), pytest.raises(nativeops.NotFiniteError):
        ours(x * torch.nan, (h, c))

    scores, targets = torch.randn(5, 1, 3), torch.tensor([[1, 2]])
    for _ in WARM:
        nt.ctc_loss(scores, targets, [5], [2])
    with pytest.raises(ValueError, match=r"input_lengths\[0\] is 6"):
        nt.ctc_loss(scores, targets, [6], [2])
    with pytest.raises(ValueError, match=r"input_lengths\[0\] = 4294967301 does not fit"):
        nt.ctc_loss(scores, targets, [2**32 + 5], [2])
