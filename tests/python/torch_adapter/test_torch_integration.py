"""The operators among PyTorch's machinery: autograd, autocast, the compiler and workers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_helpers import VARIANTS, every_device, needs_gpu, twins

import nativeops
import nativeops.torch as nt
from nativeops._core import calls as call_layer
from support import unplanned

FSA = nativeops.hmm_fsa([[1, 2], [3, 0]], [2, 1], loop=0.3)
LENGTHS = torch.tensor([5, 3])
TARGETS = torch.tensor([[1, 2], [3, 1]])
MASK = torch.arange(5)[:, None] < LENGTHS


def weights_like(x, *shape):
    return torch.linspace(-0.5, 0.5, math.prod(shape), device=x.device).view(shape) * x[0, 0, 0]


def rows_like(x):
    return x.transpose(0, 1)[:, :, None] * weights_like(x, 3, 4)


def joiner_like(x):
    return x.transpose(0, 1), weights_like(x, 2, 3, 4), weights_like(x, 5, 4), x[:, 0, 0]


# Each takes (5, 2, 4) and returns a differentiable scalar.
LOSSES = {
    "ctc": lambda x: nt.ctc_loss(x, TARGETS, LENGTHS, (2, 1), kind="logits"),
    "concatenated": lambda x: nt.ctc_loss(x, TARGETS.flatten(), (5, 3), (2, 2), 0, "sum", True),
    "full_sum": lambda x: nt.full_sum_loss(x, FSA, LENGTHS, kind="logits").sum(),
    "weights": lambda x: nt.full_sum(x, FSA, kind="cost", weights=weights_like(x, 6)).loss.sum(),
    "rnnt": lambda x: nt.rnnt_loss(rows_like(x), TARGETS, LENGTHS, (2, 1), 0, delay_penalty=0.1),
    "tdt": lambda x: nt.rnnt_loss(rows_like(x), [[0, 0]] * 2, LENGTHS, (2, 1), durations=[0, 1]),
    "joint": lambda x: nt.joint_rnnt_loss(*joiner_like(x), TARGETS, LENGTHS, (2, 1)),
    "each": lambda x: nt.joint_rnnt_loss(*joiner_like(x), TARGETS, LENGTHS, None, 0, "none").sum(),
    "lstm2": lambda x: nt.lstm2(x, weights_like(x, 1, 4), mask=MASK, start=1, step=-2)[0].sum(),
    "generic": lambda x: nt.lstm_generic(x, weights_like(x, 1, 4), c0=x[0, :, :1])[2].sum(),
    "projected": lambda x: nt.lstm2(x, weights_like(x, 2, 4), w_proj=x[0, :1, :2])[0].sum(),
    "lowmem": lambda x: nt.lstm_lowmem(x, weights_like(x, 7, 12), None, lengths=(5, 0))[1].sum(),
}
every_loss = pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)


# These write a 16-bit gradient directly.
ROUNDING = {
    "rnnt16": lambda x: nt.rnnt_loss(rows_like(x).bfloat16(), TARGETS, LENGTHS, (2, 1), 0),
    "ctc16": lambda x: LOSSES["ctc"](x.repeat(1, 1, 128).bfloat16()),
}


def alignments(x):
    arrays = (
        torch.tensor([[0, 0], [0, 0], [1, 2], [0, 0]]),
        torch.ones(2),
        torch.zeros(2, 1).int(),
    )
    soft = nt.full_sum(x.detach(), FSA, kind="cost", posteriors=True).posteriors
    forced = nt.ctc_align(x, TARGETS, LENGTHS, (2, 1), kind="logits", gaps=MASK.T[:, 2:])
    best = nt.viterbi(x, FSA, LENGTHS, kind="cost")
    emitted = nt.transducer_align(rows_like(x), TARGETS, LENGTHS, (2, 1), kind="logits", blank=0)
    return soft, *emitted, *forced, *best, *nt.fast_baum_welch(x, *arrays, MASK)


def leaf(device="cpu"):
    torch.manual_seed(0)
    return twins(device, 5, 2, 4)[0]


def value_and_gradient(function, x):
    value = function(x)
    return value, torch.autograd.grad(value, x)[0]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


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

    def spy(entry, place, tensors, *rest, **options):
        written.append(tensors["d_scores"].data_ptr())
        run(entry, place, tensors, *rest, **options)

    monkeypatch.setattr(call_layer, "run", spy)
    x = leaf()
    with unplanned():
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


class Calls(TorchDispatchMode):
    """Collects the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.found = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "nativeops":
            self.found.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


@every_device
@pytest.mark.parametrize(
    "name",
    [
        "ctc",
        "full_sum",
        "weights",
        "rnnt",
        "joint",
        "each",
        *ROUNDING,
        "lstm2",
        "projected",
        "module",
        "alignments",
    ],
)
def test_opcheck(device, name):
    x = leaf(device)
    lstm = nt.LSTM(4, 3, bidirectional=True, batch_first=True, variant="generic", device=device)
    with Calls() as calls:
        if name == "alignments":
            alignments(x)
        else:
            module = {"module": lambda x: lstm(x, lengths=[2, 1, 0, 2, 2])[0].sum()}
            loss = (LOSSES | ROUNDING | module)[name](x)
            torch.autograd.grad(loss, x, create_graph=True)  # runs the backward operator
    assert len(calls.found) == (5 if name == "alignments" else 2)
    for operator, args in calls.found.items():
        forward = "backward" not in operator.name()
        leaves = [
            each.detach().requires_grad_(forward and each.requires_grad)
            if isinstance(each, torch.Tensor)
            else each
            for each in args
        ]
        torch.library.opcheck(operator, leaves)


@every_device
@every_loss
def test_compiles_into_one_graph(device, loss_of):
    x = leaf(device)
    value, gradient = value_and_gradient(loss_of, x)
    loss = torch.compile(loss_of, fullgraph=True, backend="aot_eager")(x)
    for factor in (2, 1):
        (actual,) = torch.autograd.grad(factor * loss, x, retain_graph=True)
        torch.testing.assert_close((loss, actual), (value, factor * gradient))


# pre_dispatch freezes saved outputs, such as an LSTM's y, for PyTorch's own operators too.
@pytest.mark.parametrize(
    ("name", "pre_dispatch"),
    [*((name, False) for name in LOSSES), ("ctc", True), ("full_sum", True)],
)
def test_a_graph_traced_on_real_tensors_serves_other_gradients(name, pre_dispatch):
    def gradient(x, factor):
        return torch.autograd.grad(LOSSES[name](x), x, factor)[0]

    traced = make_fx(gradient, pre_dispatch=pre_dispatch)(leaf(), torch.tensor(1.0))
    others = (2 * leaf(), torch.tensor(3.0))
    torch.testing.assert_close(traced(*others), gradient(*others))


@every_device
def test_alignments_and_packed_weights_compile(device):
    x = leaf(device)
    packed = nt.pack_lstm_weights(weights_like(x.detach(), 1, 4))

    def function(x):
        return *alignments(x), *nt.lstm2(x, packed)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), function(x))


@every_device
@pytest.mark.parametrize(
    ("backend", "variant"), [("inductor", "lstm2"), *(("aot_eager", each) for each in VARIANTS[1:])]
)
def test_one_compilation_serves_all_shapes_and_automata(device, backend, variant):
    torch.manual_seed(0)
    lstm = nt.LSTM(4, 6, 2, bidirectional=True, batch_first=True, variant=variant, device=device)
    output = nn.Linear(12, 5, device=device)
    parameters = [*lstm.parameters(), *output.parameters()]

    def step(x, lengths, fsa):
        logits = output(lstm(x, lengths=lengths)[0]).transpose(0, 1)
        return nt.full_sum_loss(logits, fsa, lengths, kind="logits").mean()

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for index, (batch, frames) in enumerate([(3, 9), (7, 70), (2, 11)]):
        x, lengths = torch.randn(batch, frames, 4, device=device), frames - torch.arange(batch)
        fsa = nativeops.ctc_fsa(torch.randint(1, 5, (batch, index + 1)), [index + 1] * batch)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            ours = compiled(x, lengths, fsa)
        eager = step(x, lengths, fsa)
        del fsa
        results = [(loss, *torch.autograd.grad(loss, parameters)) for loss in (ours, eager)]
        torch.testing.assert_close(*results)


def all_gradients(_=None):
    """Large enough for the kernels to use their threads."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(100, 16, 256, generator=generator).requires_grad_()
    y = nt.lstm2(x, torch.randn(64, 256, generator=generator) / 8)[0]
    loss = nt.ctc_loss(y, [[1, 2, 3]] * 16, [100] * 16, [3] * 16, kind="logits")
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_forked_workers_and_threads():
    expected = all_gradients()
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
    forked = list(DataLoader(range(2), collate_fn=all_gradients, **options))
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(all_gradients, range(2)))
    torch.testing.assert_close(forked + threaded, [expected] * 4)


def recorded(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*/*.json"))]


def test_follows_pytorchs_thread_count(tmp_path):
    before = torch.get_num_threads()
    try:
        with nativeops.record(tmp_path):
            for threads in (1, 3):
                torch.set_num_threads(threads)
                LOSSES["ctc"](leaf())
    finally:
        torch.set_num_threads(before)
    assert [call["threads"] for call in recorded(tmp_path)] == [1, 3]


@every_device
@every_loss
def test_checked_mode_covers_forward_and_backward(device, loss_of):
    x = leaf(device)
    loss = loss_of(x)
    with nativeops.checked():
        with pytest.raises(nativeops.NotFiniteError, match=r"d_\w+\["):
            (loss * math.nan).backward()
        with pytest.raises(nativeops.NotFiniteError):
            loss_of(x * math.nan)


@every_device
@every_loss
def test_recordings_name_the_caller_and_replay(device, loss_of, tmp_path):
    with nativeops.record(tmp_path):
        loss_of(leaf(device)).backward()
    forward, backward = recorded(tmp_path)
    assert (forward["file"], forward["line"]) == (__file__, loss_of.__code__.co_firstlineno)
    assert backward["file"] == __file__
    assert "saved" not in backward["inputs"]
    assert [call.outcome for call in nativeops.replay(tmp_path)] == ["agrees"] * 2


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("path", ["per_frame", "persistent"])
def test_side_streams_and_graph_capture(device, path):
    lstm, x = nt.LSTM(4, 4, device=device), leaf(device)
    lengths, targets, target_lens = LENGTHS.cuda(), TARGETS.cuda(), torch.tensor([2, 1]).cuda()

    def step(x):
        y = lstm(x, lengths=lengths)[0]
        loss = nt.ctc_loss(y, targets, lengths, target_lens, kind="logits")
        return loss + nt.full_sum_loss(y, FSA, lengths, kind="logits").sum()

    nt.set_cuda_lstm_path(path)
    try:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value_and_gradient(step, x)
        with torch.cuda.graph(graph, stream=stream):
            captured = value_and_gradient(step, x)
        x.detach().mul_(2)
        graph.replay()
        torch.testing.assert_close(captured, value_and_gradient(step, x.detach().requires_grad_()))
    finally:
        nt.set_cuda_lstm_path("default")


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


def test_transducer_align_has_no_default_blank():
    with pytest.raises(TypeError, match="blank"):
        nt.transducer_align(rows_like(leaf()), TARGETS, kind="logits")
