"""The operators on automata.

An Fsa reaches them as its token, a tensor that they look up when they run. So a compiled graph
serves any automata, and each Fsa is prepared once per device.
"""

import torch

from nativeops._core.calls import Prepared, call
from nativeops._ops.fsa import by_token, prepare_scaled
from nativeops.torch._loss import Loss
from nativeops.torch._operator import Operator, Values
from nativeops.torch._place import TorchPlace

# A captured CUDA graph reads these buffers at each replay, and nothing tells when it has gone.
_captured: dict[int, Prepared] = {}


class _OnAutomata(Operator):
    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        fsa = by_token.get(int(given["fsa"]))
        if fsa is None:
            raise ValueError(
                "fsa no longer exists: a graph holds an Fsa by reference, in one process"
            )
        prepared = fsa._prepared_for(place)
        if prepared.buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[id(prepared)] = prepared
        elif prepared.buffer.is_cuda:  # it may be freed on another stream than this one
            prepared.buffer.record_stream(torch.cuda.current_stream(place.torch_device))
        place.check_lengths("lengths", given["lengths"], len(given["scores"]))
        call(self.entry, place, given, outputs, prepared)


class _FullSum(_OnAutomata, Loss):
    pass


class _BaumWelch(Operator):
    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        arrays = (given[name] for name in ("edges", "weights", "start_end_states", "tdp_scale"))
        call(self.entry, place, given | {"weights": None}, outputs, prepare_scaled(place, *arrays))


_SEARCH = (
    "Tensor scores, Tensor? weights, Tensor fsa, Tensor? lengths, str kind, int? max_scratch_bytes"
)
FULL_SUM = _FullSum(
    "full_sum",
    f"full_sum({_SEARCH}, bool gradient, bool posteriors)",
    "loss status d_scores posteriors",
    _OnAutomata(
        "full_sum_gradient",
        f"full_sum_backward({_SEARCH}, Tensor d_loss, bool gradient, bool weight_gradient)",
        "d_scores d_weights",
    ),
)
VITERBI = _OnAutomata("viterbi", f"viterbi({_SEARCH})", "labels edges cost status")
BAUM_WELCH = _BaumWelch(
    "fast_baum_welch",
    "fast_baum_welch(Tensor am_scores, Tensor edges, Tensor weights, Tensor start_end_states, "
    "Tensor? float_idx, float tdp_scale, int? max_scratch_bytes)",
    "fwdbwd obs_scores",
)
