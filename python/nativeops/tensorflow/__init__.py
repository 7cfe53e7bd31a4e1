"""The operations as TensorFlow ops on the CPU and CUDA, with shape functions and gradients."""

from nativeops._traced.losses import CtcAlignResult, FullSumResult, Losses, ViterbiResult
from nativeops._traced.lstm import Lstms
from nativeops.tensorflow._framework import TENSORFLOW, FsaTensors
from nativeops.tensorflow._functions import as_written, ctc_loss, fast_baum_welch_staircase

__all__ = [
    "CtcAlignResult",
    "FsaTensors",
    "FullSumResult",
    "ViterbiResult",
    "ctc_align",
    "ctc_loss",
    "fast_baum_welch",
    "fast_baum_welch_staircase",
    "full_sum",
    "full_sum_loss",
    "lstm2",
    "lstm_generic",
    "lstm_lowmem",
    "rnnt_loss",
    "viterbi",
]

lstm2 = as_written(Lstms(TENSORFLOW).lstm2)
lstm_generic = as_written(Lstms(TENSORFLOW).lstm_generic)
lstm_lowmem = as_written(Lstms(TENSORFLOW).lstm_lowmem)
full_sum = as_written(Losses(TENSORFLOW).full_sum)
full_sum_loss = as_written(Losses(TENSORFLOW).full_sum_loss)
viterbi = as_written(Losses(TENSORFLOW).viterbi)
fast_baum_welch = as_written(Losses(TENSORFLOW).fast_baum_welch)
ctc_align = as_written(Losses(TENSORFLOW).ctc_align)
rnnt_loss = as_written(Losses(TENSORFLOW).rnnt_loss)
