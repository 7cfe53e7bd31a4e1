"""LSTM, automaton and transducer kernels for NumPy. `nativeops.torch` adapts them to PyTorch.

T frames, B sequences, H cells, I input width, D labels, E edges, L target length. Arrays are
time-major but for the transducers, and results float32 or int32. A cost is a negative natural
logarithm.
"""

import sys

from nativeops._core.context import checked, get_num_threads, set_num_threads
from nativeops._core.library import VERSION, DeviceError, NotFiniteError
from nativeops._core.memory import release_scratch
from nativeops._debug.dump import load_dump, replay_baum_welch, save_dump
from nativeops._debug.info import BuildInfo, build_info
from nativeops._debug.record import Recording, record, record_if_the_environment_asks
from nativeops._debug.replay import ReplayedCall, replay
from nativeops._ops.alignment import CtcAlignResult, WordSpan, align_words, ctc_align
from nativeops._ops.automata import (
    BaumWelchResult,
    FullSumResult,
    Status,
    ViterbiResult,
    ctc_loss,
    fast_baum_welch,
    fast_baum_welch_staircase,
    full_sum,
    viterbi,
)
from nativeops._ops.builders import (
    batch_fsas,
    ctc_fsa,
    hmm_fsa,
    lexicon_fsa,
    parse_fsa,
    read_fsa,
    staircase_fsa,
)
from nativeops._ops.fsa import Fsa
from nativeops._ops.lstm import (
    LstmGradients,
    LstmResult,
    _Tape,  # noqa: F401
    lstm2,
    lstm_generic,
    lstm_lowmem,
)
from nativeops._ops.packed import PackedLstmWeights, pack_lstm_weights
from nativeops._ops.transducer import (
    JointTransducerResult,
    TransducerAlignResult,
    TransducerResult,
    joint_transducer_loss,
    transducer_align,
    transducer_loss,
)

__version__ = VERSION

__all__ = [
    "BaumWelchResult",
    "BuildInfo",
    "CtcAlignResult",
    "DeviceError",
    "Fsa",
    "FullSumResult",
    "JointTransducerResult",
    "LstmGradients",
    "LstmResult",
    "NotFiniteError",
    "PackedLstmWeights",
    "Recording",
    "ReplayedCall",
    "Status",
    "TransducerAlignResult",
    "TransducerResult",
    "ViterbiResult",
    "WordSpan",
    "align_words",
    "batch_fsas",
    "build_info",
    "checked",
    "ctc_align",
    "ctc_fsa",
    "ctc_loss",
    "fast_baum_welch",
    "fast_baum_welch_staircase",
    "full_sum",
    "get_num_threads",
    "hmm_fsa",
    "joint_transducer_loss",
    "lexicon_fsa",
    "load_dump",
    "lstm2",
    "lstm_generic",
    "lstm_lowmem",
    "pack_lstm_weights",
    "parse_fsa",
    "read_fsa",
    "record",
    "release_scratch",
    "replay",
    "replay_baum_welch",
    "save_dump",
    "set_num_threads",
    "staircase_fsa",
    "transducer_align",
    "transducer_loss",
    "viterbi",
]

# Pickles of release 1.0 name these modules. All that they can hold, _Tape too, is found here.
_OLD_MODULES = "automata builders context dump info library lstm memory packed record replay"
sys.modules.update({f"nativeops._{name}": sys.modules[__name__] for name in _OLD_MODULES.split()})

record_if_the_environment_asks()
