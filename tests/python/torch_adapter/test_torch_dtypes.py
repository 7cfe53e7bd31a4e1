"""16-bit scores are read in place, and their gradient is rounded once, after d_loss is applied."""

import pytest
import torch
from torch_helpers import every_device

import nativeops
import nativeops.torch as nt
from nativeops._core import calls

TARGETS, LENGTHS = torch.tensor([[1, 2], [3, 1]]), torch.tensor([9, 7])
FSA = nativeops.ctc_fsa(TARGETS, None)
LOSSES = {
    "ctc": lambda x: nt.ctc_loss(x, TARGETS, LENGTHS, (2, 2), kind="logits"),
    "full_sum": lambda x: nt.full_sum_loss(x, FSA, LENGTHS, kind="logits").sum(),
    "weights": lambda x: nt.full_sum_loss(
        x, FSA, kind="logits", weights=torch.zeros(FSA.num_edges, requires_grad=True)
    ).sum(),
}
every_loss = pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)
every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
# The CTC loss keeps no float32 gradient where there are many labels.
every_width = pytest.mark.parametrize("labels", [5, 600])


def logits(labels, dtype, device="cpu"):
    values = 5 * torch.randn(9, 2, labels, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype).requires_grad_()


def assert_rounded_once(loss_of, x, scale, reference=None):
    wide = x.detach().float().requires_grad_()
    loss, expected = loss_of(x), (reference or loss_of)(wide)
    assert torch.equal(loss, expected)
    (gradient,) = torch.autograd.grad(scale * loss, x)
    (exact,) = torch.autograd.grad(scale * expected, wide)
    assert gradient.dtype == x.dtype
    # Half a step of the dtype, and float32's own error. Rounding before scaling would exceed it.
    limits = torch.finfo(x.dtype)
    half_step = 2.0 ** exact.abs().clamp(min=limits.tiny).log2().floor() * limits.eps / 2
    assert ((gradient.float() - exact).abs() <= 1.01 * half_step).all()


@every_device
@every_loss
@every_dtype
@every_width
@pytest.mark.parametrize("scale", [1, 0.3, 3000])
def test_the_gradient_is_rounded_once(device, loss_of, dtype, labels, scale):
    assert_rounded_once(loss_of, logits(labels, dtype, device), scale)


@every_loss
@every_width
def test_under_the_compiler(loss_of, labels):
    if loss_of is LOSSES["weights"]:
        weights = torch.zeros(FSA.num_edges, requires_grad=True)

        def loss_of(x):
            return nt.full_sum_loss(x, FSA, kind="logits", weights=weights).sum()

    compiled = torch.compile(loss_of, fullgraph=True, backend="aot_eager")
    assert_rounded_once(compiled, logits(labels, torch.float16), 3000, loss_of)
    torch.compiler.reset()


@every_dtype
def test_c_reads_the_scores_and_writes_the_grad_itself(dtype, monkeypatch):
    seen, run = [], calls.run

    def spy(entry, place, values, outputs):
        outputs = run(entry, place, values, outputs)
        scores = place.fitted(entry.inputs["scores"], values["scores"])
        seen.append((scores.data_ptr(), outputs["d_scores"].data_ptr()))
        return outputs

    monkeypatch.setattr(calls, "run", spy)
    x = logits(600, dtype)
    LOSSES["ctc"](x).backward()
    assert seen == [(x.data_ptr(), x.grad.data_ptr())]


@every_device
@every_dtype
def test_alignments(device, dtype):
    def alignments(x):
        arrays = (FSA.edges, FSA.weights, FSA.start_end_states, None)
        soft = nt.full_sum(x, FSA, kind="logits", posteriors=True).posteriors
        return soft, *nt.viterbi(x, FSA, kind="logits"), *nt.fast_baum_welch(x, *arrays)

    x = logits(5, dtype, device).detach()
    torch.testing.assert_close(alignments(x), alignments(x.float()), rtol=0, atol=0)


@every_loss
@every_dtype
def test_recordings_replay(loss_of, dtype, tmp_path):
    with nativeops.record(tmp_path):
        loss_of(logits(600, dtype)).backward()
    assert [(call.outcome, call.difference) for call in nativeops.replay(tmp_path)] == [
        ("agrees", 0)
    ] * 2
