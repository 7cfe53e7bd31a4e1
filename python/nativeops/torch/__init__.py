"""The operations for PyTorch tensors on the CPU and CUDA, with autograd and torch.compile."""

from typing import NoReturn

from nativeops.torch._alignment import (
    CtcAlignResult,
    TokenSpan,
    ctc_align,
    forced_align,
    merge_tokens,
)
from nativeops.torch._automata import (
    FullSumResult,
    ViterbiResult,
    fast_baum_welch,
    full_sum,
    full_sum_loss,
    viterbi,
)
from nativeops.torch._cell import LSTMCell
from nativeops.torch._convert import convert, quantize, restore
from nativeops.torch._ctc import CTCLoss, ctc_loss
from nativeops.torch._joint import joint_rnnt_loss
from nativeops.torch._lstm import (
    PackedLstmWeights,
    lstm2,
    lstm_generic,
    lstm_lowmem,
    pack_lstm_weights,
)
from nativeops.torch._module import LSTM
from nativeops.torch._place import set_cuda_lstm_path
from nativeops.torch._transducer import RNNTLoss, TransducerAlignResult, rnnt_loss, transducer_align

__all__ = [
    "LSTM",
    "CTCLoss",
    "CtcAlignResult",
    "FullSumResult",
    "LSTMCell",
    "PackedLstmWeights",
    "RNNTLoss",
    "TokenSpan",
    "TransducerAlignResult",
    "ViterbiResult",
    "convert",
    "ctc_align",
    "ctc_loss",
    "fast_baum_welch",
    "forced_align",
    "full_sum",
    "full_sum_loss",
    "joint_rnnt_loss",
    "lstm2",
    "lstm_generic",
    "lstm_lowmem",
    "merge_tokens",
    "pack_lstm_weights",
    "quantize",
    "restore",
    "rnnt_loss",
    "set_cuda_lstm_path",
    "transducer_align",
    "viterbi",
]


def _refuse_scripting(*_: object) -> NoReturn:
    raise RuntimeError(
        "torch.jit.script cannot compile nativeops: use torch.compile or torch.jit.trace. For "
        "LSTM, LSTMCell and CTCLoss, you can script nativeops.torch.restore(model)"
    )


class _NoConstants:
    __iter__ = _refuse_scripting


# What TorchScript looks at first in a function, and in a module that it has not been told to skip.
for _each in map(globals().__getitem__, __all__):
    if isinstance(_each, type):
        _each.__constants__ = _NoConstants()  # type: ignore[attr-defined]
    else:
        _each.__prepare_scriptable__ = _refuse_scripting
