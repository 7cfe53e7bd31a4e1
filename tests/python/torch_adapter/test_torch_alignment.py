"""ctc_align, and the replacements for torchaudio's forced_align and merge_tokens."""

import pytest
import torch
from torch_helpers import every_device

import nativeops
import nativeops.torch as nt


def batch(device="cpu"):
    torch.manual_seed(0)
    log_probs = (3 * torch.randn(3, 80, 6)).log_softmax(-1)
    targets = torch.randint(1, 6, (3, 20))
    given = (log_probs, targets, torch.tensor([80, 41, 3]), torch.tensor([20, 9, 0]))
    return [each.to(device) for each in given]


@every_device
def test_ctc_align_agrees_with_numpy(device):
    log_probs, targets, lengths, counts = batch(device)
    targets[1, 9:] = -100
    scores = log_probs.transpose(0, 1).requires_grad_()
    options = {"kind": "logits", "gaps": torch.rand(3, 21) < 0.3, "gap_penalty": 1}
    actual = nt.ctc_align(scores, targets, lengths, counts, **options)
    expected = nativeops.ctc_align(scores, targets, lengths, counts, **options)
    assert actual.in_gap.any()
    for name, tensor in actual._asdict().items():
        torch.testing.assert_close(tensor.cpu(), torch.from_numpy(getattr(expected, name)))


@every_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_forced_align_takes_batches_and_keeps_dtypes(device, dtype, integers):
    log_probs, targets, lengths, counts = batch(device)
    log_probs, targets = log_probs.to(dtype), targets.to(integers)
    labels, scores = nt.forced_align(log_probs, targets, lengths, counts)
    assert (labels.dtype, scores.dtype, labels.shape) == (integers, dtype, (3, 80))
    for b, (frames, count) in enumerate(zip(lengths, counts, strict=True)):
        alone = nt.forced_align(log_probs[b, None, :frames], targets[b, None, :count])
        torch.testing.assert_close((labels[b, None, :frames], scores[b, None, :frames]), alone)
        assert not scores[b, frames:].any()
        spans = nt.merge_tokens(labels[b], scores[b])
        assert [span.token for span in spans] == targets[b, :count].tolist()
    assert scores[0, 7] == log_probs[0, 7, labels[0, 7]]


def test_merge_tokens():
    tokens = torch.tensor([3, 1, 1, 3, 1, 2, 2, 2])
    spans = nt.merge_tokens(tokens, torch.arange(8.0), blank=3)
    assert spans == [nt.TokenSpan(1, 1, 3, 1.5), nt.TokenSpan(1, 4, 5, 4), nt.TokenSpan(2, 5, 8, 6)]
    assert len(spans[-1]) == 3
    assert nt.merge_tokens(tokens[:0], torch.zeros(0)) == []
    with pytest.raises(ValueError, match=r"shape \(T\)"):
        nt.merge_tokens(tokens[None], torch.zeros(1, 8))


def test_forced_align_names_what_is_wrong():
    log_probs, targets, lengths, counts = batch()
    with pytest.raises(RuntimeError, match=r"sequence 2, targets length is too long.* has 3"):
        nt.forced_align(log_probs, targets, lengths)
    with pytest.raises(ValueError, match=r"input_lengths\[0\] is 81"):
        nt.forced_align(log_probs, targets, lengths + 1, counts)
    with pytest.raises(ValueError, match=r"targets\[0, \d+\] is 5, the blank"):
        nt.forced_align(log_probs, targets, blank=5)
    with pytest.raises(ValueError, match=r"targets has shape \(20,\)"):
        nt.forced_align(log_probs[:1], targets[0])
    with pytest.raises(RuntimeError, match="sequence 0, log_probs holds a NaN"):
        nt.forced_align(log_probs * torch.nan, targets)


def test_the_same_results_as_torchaudio():
    functional = pytest.importorskip("torchaudio.functional")
    log_probs, targets, *_ = batch()
    for arguments in ((log_probs[:1], targets[:1]), (log_probs[1:2].double(), targets[1:2].int())):
        ours, theirs = nt.forced_align(*arguments), functional.forced_align(*arguments)
        torch.testing.assert_close(ours, theirs)
        expected = functional.merge_tokens(theirs[0][0], theirs[1][0])
        for span, other in zip(nt.merge_tokens(ours[0][0], ours[1][0]), expected, strict=True):
            assert vars(span) == pytest.approx(vars(other))
