"""What our modules add to PyTorch's, in PyTorch's own operations, for calls that go its way."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nativeops.torch._tensors import check_range, int32
from nativeops.torch._watchers import is_traced


def _checked_lengths(name: str, lengths: Tensor, padded: Tensor) -> Tensor:
    """(B) in int64 beside time-major data. As for the kernels, only the host refuses a value."""
    if not is_traced():
        if lengths.shape != padded.shape[1:2]:
            got = tuple(lengths.shape)
            raise ValueError(f"{name} has shape {got}, expected ({padded.shape[1]},)")
        if lengths.is_cpu:
            check_range(name, int32(name, lengths), len(padded))
    return lengths.to(padded.device, torch.int64)


def _real_frames(padded: Tensor, lengths: Tensor) -> Tensor:
    """A mask, (T, B, 1)."""
    return (torch.arange(padded.shape[0], device=padded.device)[:, None] < lengths)[..., None]


def _flipped(padded: Tensor, lengths: Tensor) -> Tensor:
    """Each sequence's real frames in reverse order. The padding stays where it is."""
    frames = torch.arange(padded.shape[0], device=padded.device)[:, None]
    index = torch.where(frames < lengths, lengths - 1 - frames, frames)
    return padded.gather(0, index[..., None].expand_as(padded))


def _outputs(lstm: nn.LSTM, weights: Sequence[Tensor], x: Tensor, h: Tensor, c: Tensor) -> Tensor:
    """One direction over all frames, as an LSTM without a projection, since ONNX has none."""
    plain = list(weights)
    if lstm.proj_size:
        # The recurrent weights take the projection in, so h joins the first frame's input.
        w_ih, w_hh, *biases, w_hr = weights
        plain = [torch.cat([w_ih, w_hh], 1), w_hh @ w_hr, *biases]
        is_first = torch.arange(x.shape[0], device=x.device)[:, None, None] == 0
        x, h = torch.cat([x, h * is_first], 2), torch.zeros_like(c)
    y = torch.lstm(x, (h, c), plain, lstm.bias, 1, 0.0, lstm.training, False, False)[0]
    return functional.linear(y, weights[-1]) if lstm.proj_size else y


def _ragged_direction(
    lstm: nn.LSTM, weights: Sequence[Tensor], x: Tensor, h: Tensor, c: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch runs on through the padding, so the final state is recovered from the outputs."""
    real = _real_frames(x, lengths)
    x = x.masked_fill(~real, 0)
    y = _outputs(lstm, weights, x, h, c)
    history = torch.cat([h, y])
    h_final = history.gather(0, lengths[None, :, None].expand_as(h))

    gates = functional.linear(x, weights[0]) + functional.linear(history[:-1], weights[1])
    i, f, g, _ = (gates + weights[2] + weights[3] if lstm.bias else gates).chunk(4, -1)
    # The final c is the sum of c0 and each frame's input, each times all later forget gates.
    terms = torch.cat([c, i.sigmoid() * g.tanh() * real])
    minus_log_f = torch.cat([functional.softplus(-f, threshold=40) * real, torch.zeros_like(c)])
    c_final = (terms * (-minus_log_f.flip(0).cumsum(0).flip(0)).exp()).sum(0, keepdim=True)
    return y.masked_fill(~real, 0), h_final, c_final


def ragged_lstm(
    lstm: nn.LSTM, x: Tensor, hx: tuple[Tensor, Tensor] | None, lengths: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """torch.nn.LSTM on time-major input with lengths.

    A PackedSequence would take no empty sequence, and torch.export cannot trace one.
    """
    is_bad = None
    if lengths is None:
        lengths = torch.ones_like(x[:, :, 0], dtype=torch.int64).sum(0)
    else:  # one outside 0..T, where T may be symbolic, makes its sequence NaN as in the kernels
        given = _checked_lengths("lengths", lengths, x)
        lengths = _real_frames(x, given).sum((0, 2))
        is_bad = (lengths != given)[:, None]
    flat, count = lstm._flat_weights, len(lstm._all_weights[0])
    if hx is None:
        rows = (len(lstm._all_weights), x.shape[1])
        hx = (
            x.new_zeros(*rows, lstm.proj_size or lstm.hidden_size),
            x.new_zeros(*rows, lstm.hidden_size),
        )
    h_finals: list[Tensor] = []
    c_finals: list[Tensor] = []
    for layer in range(lstm.num_layers):
        x = functional.dropout(x, lstm.dropout, lstm.training) if layer else x
        outputs = []
        for is_reverse in range(1 + lstm.bidirectional):
            k = len(h_finals)
            weights: Any = flat[k * count : (k + 1) * count]
            frames = _flipped(x, lengths) if is_reverse else x
            y, h, c = _ragged_direction(
                lstm, weights, frames, hx[0][k : k + 1], hx[1][k : k + 1], lengths
            )
            outputs.append(_flipped(y, lengths) if is_reverse else y)
            h_finals.append(h)
            c_finals.append(c)
        x = torch.cat(outputs, -1)
    results = [x, torch.cat(h_finals), torch.cat(c_finals)]
    if is_bad is not None:
        results = [each * torch.ones_like(each).masked_fill(is_bad, math.nan) for each in results]
    return results[0], (results[1], results[2])


def ctc_losses(
    scores: Tensor, targets: Tensor, lengths: Tensor, counts: Tensor, kind: str, blank: int
) -> Tensor:
    """PyTorch's CTC losses (B), with the true gradient, which is 0 without a path."""
    lengths = _checked_lengths("input_lengths", lengths, scores)
    real = _real_frames(scores, lengths)
    scores = (-scores if kind == "cost" else scores).masked_fill(~real, 0)
    # PyTorch's gradient is right only behind a log-softmax, which the loss then has to undo.
    log_probs, rest = scores.log_softmax(-1), (targets, lengths, counts, blank, "none")
    # At -inf it is NaN, so there a cost stands in that any path avoids if it can.
    finite = log_probs.masked_fill(log_probs == -math.inf, -1e9)
    loss = functional.ctc_loss(finite, *rest, zero_infinity=True)
    if kind != "logits":
        loss = loss - (scores.logsumexp(-1, keepdim=True) * real).sum((0, 2))
    return loss.masked_fill(functional.ctc_loss(log_probs.detach(), *rest) == math.inf, math.inf)
