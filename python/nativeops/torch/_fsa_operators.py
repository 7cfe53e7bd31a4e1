"""The operators on automata.

An Fsa reaches them as its token, a tensor that they look up when they run. So a compiled graph
serves any automata, and each Fsa is prepared once per device. A graph that may be stored holds the
Fsa's arrays too, from which another process makes it anew.
"""

import weakref

import torch

from nativeops._core.calls import Values
from nativeops._graphs.fsa import Fsa, by_token, checked_fsa
from nativeops._graphs.prepare import FIELDS, prepare_scaled
from nativeops.torch._loss import Loss
from nativeops.torch._operator import Operator
from nativeops.torch._place import TorchPlace
from nativeops.torch._watchers import is_exporting, run_while_compiling

_ARRAYS = [f"fsa_{name}" for name in FIELDS]
# A captured CUDA graph reads these buffers at each replay, and nothing tells when it has gone.
_captured: dict[int, torch.Tensor] = {}


def fsa_arguments(fsa: Fsa) -> Values:
    """An operator's arguments for automata."""
    # Arrays of new sizes would make torch.compile start again, and its graphs stay in this process.
    if torch.compiler.is_dynamo_compiling() and not is_exporting():
        return {"fsa": torch.from_numpy(checked_fsa(fsa)._token)}
    return dict(zip(["fsa", *_ARRAYS], _as_tensors(checked_fsa(fsa))))  # noqa: B905


@run_while_compiling  # a strict export that traced this would store zeros for the arrays
def _as_tensors(fsa: Fsa) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, (fsa._token, *fsa._writable)))


def _fsa_of(given: Values) -> Fsa:
    key = given["fsa"].numpy(force=True).tobytes()
    if (fsa := by_token.get(key)) is not None:
        return fsa
    if given["fsa_edges"] is None:
        raise ValueError(
            "this graph refers to an Fsa of the process that made it, and lacks its arrays: "
            "export or trace the model again"
        )
    fsa = by_token[key] = Fsa(*(given[name] for name in _ARRAYS))
    weakref.finalize(given["fsa"].untyped_storage(), by_token.pop, key, None)
    return fsa


class _OnAutomata(Operator):
    def compute(self, given: Values, place: TorchPlace) -> Values:
        given |= _fsa_of(given)._prepared_for(place)
        buffer = given["fsa.buffer"]
        if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            _captured[buffer.data_ptr()] = buffer
        elif buffer.is_cuda:  # it may be freed on another stream than this one
            buffer.record_stream(torch.cuda.current_stream(place.device))
        place.check_lengths("lengths", given["lengths"], len(given["scores"]))
        return super().compute(given, place)


class _FullSum(_OnAutomata, Loss):
    pass


class _BaumWelch(Operator):
    def compute(self, given: Values, place: TorchPlace) -> Values:
        return super().compute(given | prepare_scaled(place, given), place)


_SEARCH = (
    "Tensor scores, Tensor? weights, Tensor fsa, Tensor? lengths, str kind, int? max_scratch_bytes"
)
_FSA = ", ".join(f"Tensor? {name}=None" for name in _ARRAYS)
FULL_SUM = _FullSum(
    "full_sum",
    f"full_sum({_SEARCH}, bool gradient, bool posteriors, {_FSA})",
    "loss status d_scores posteriors",
    _OnAutomata(
        "full_sum_gradient",
        f"full_sum_backward({_SEARCH}, Tensor d_loss, bool gradient, bool weight_gradient, {_FSA})",
        "d_scores d_weights",
    ),
)
VITERBI = _OnAutomata("viterbi", f"viterbi({_SEARCH}, {_FSA})", "labels edges cost status")
BAUM_WELCH = _BaumWelch(
    "fast_baum_welch",
    "fast_baum_welch(Tensor am_scores, Tensor edges, Tensor weights, Tensor start_end_states, "
    "Tensor? float_idx, float tdp_scale, int? max_scratch_bytes)",
    "fwdbwd obs_scores",
)
