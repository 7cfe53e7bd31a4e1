"""What the PyTorch tests share: devices, settings, comparisons and float64 references."""

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
strict = settings(suppress_health_check=[HealthCheck.too_slow])  # the rest is the profile's
seeds = st.integers(0, 2**31)
VARIANTS = ["lstm2", "generic", "lowmem"]


def assert_relative(actual, expected, name=""):
    """The LSTM's stated accuracy."""
    assert actual.shape == expected.shape, name
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert (actual - expected).norm() <= 1e-5 * max(expected.norm(), 1e-20), name


def assert_near(actual, expected, atol=1e-5):
    """The automata's stated accuracy."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-6)


def twins(device, *shape, scale=1.0):
    """A random float32 leaf on the device, and its float64 copy on the CPU."""
    values = scale * torch.randn(shape)
    return values.to(device, copy=True).requires_grad_(), values.double().requires_grad_()


def backward_both(ours, theirs):
    """Runs backward through two lists of outputs, with the same random gradients."""
    incoming = [torch.randn(each.shape) for each in theirs]
    torch.autograd.backward(ours, [each.to(ours[0].device) for each in incoming])
    torch.autograd.backward(theirs, [each.double() for each in incoming])


def reference_lstm(z, w, y0, c0, real, start=0, step=1, gate_order="gifo", w_proj=None):
    frames = range(start, len(z), step) if step > 0 else range(len(z) - 1 - start, -1, step)
    h, c = y0, c0
    outputs = [torch.zeros_like(h)] * len(z)
    for t in frames:
        gates = dict(zip(gate_order, (z[t] + h @ w).chunk(4, dim=1), strict=True))
        new_c = gates["f"].sigmoid() * c + gates["i"].sigmoid() * gates["g"].tanh()
        new_h = gates["o"].sigmoid() * new_c.tanh()
        new_h = new_h if w_proj is None else new_h @ w_proj
        here = real[t, :, None]
        h, c, outputs[t] = new_h.where(here, h), new_c.where(here, c), new_h * here
    return torch.stack(outputs), h, c


def as_costs(scores, kind):
    return {"cost": scores, "log_prob": -scores, "logits": -scores.log_softmax(-1)}[kind]


def reference_probabilities(costs, fsa, weights, lengths):
    """Each sequence's sum over paths, as products of transition matrices."""
    source, sink, label, sequence = torch.tensor(fsa.edges).long()
    start, end = torch.tensor(fsa.start_end_states).long()
    states = int(max(source.max(), sink.max(), start.max(), end.max())) + 1
    totals = []
    for b, length in enumerate(lengths):
        own = b if len(start) > 1 else 0
        alpha = torch.eye(states, dtype=torch.float64)[start[own]]
        for t in range(length):
            flow = alpha[source] * (-weights - costs[t, b, label]).exp() * (sequence == own)
            alpha = torch.zeros_like(alpha).index_add(0, sink, flow)
        totals.append(alpha[end[own]])
    return torch.stack(totals)
