"""The operations for JAX arrays on the CPU and CUDA, under jit, grad, vmap and shard_map."""

from nativeops._traced.losses import CtcAlignResult, FullSumResult, Losses, ViterbiResult
from nativeops._traced.lstm import Lstms
from nativeops.jax._automata import PreparedFsa, prepare
from nativeops.jax._ctc import ctc_loss
from nativeops.jax._framework import JAX

__all__ = [
    "CtcAlignResult",
    "FullSumResult",
    "PreparedFsa",
    "ViterbiResult",
    "ctc_align",
    "ctc_loss",
    "fast_baum_welch",
    "full_sum",
    "full_sum_loss",
    "lstm2",
    "lstm_generic",
    "lstm_lowmem",
    "prepare",
    "rnnt_loss",
    "viterbi",
]

lstm2 = Lstms(JAX).lstm2
lstm_generic = Lstms(JAX).lstm_generic
lstm_lowmem = Lstms(JAX).lstm_lowmem
full_sum = Losses(JAX).full_sum
full_sum_loss = Losses(JAX).full_sum_loss
viterbi = Losses(JAX).viterbi
fast_baum_welch = Losses(JAX).fast_baum_welch
ctc_align = Losses(JAX).ctc_align
rnnt_loss = Losses(JAX).rnnt_loss
