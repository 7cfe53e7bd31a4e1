"""Tells who is watching a call: a compiler, a tracer, a transform, or nobody."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from nativeops.torch._private import count_dispatch_modes, in_transform, with_compiler

Function = TypeVar("Function", bound=Callable[..., Any])

_PLAIN = (Tensor, torch.nn.Parameter)
_PROBE = torch.empty(0, device="cpu")
# Neither exists in every release.
is_jit_tracing: Callable[[], bool] = getattr(torch.jit, "is_tracing", lambda: False)
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def run_while_compiling(function: Function) -> Function:
    """Makes the compiler call a function for its result, and not trace it."""
    with_compiler(lambda: torch.compiler.assume_constant_result(function))
    return function


def is_traced() -> bool:
    """Whether the call is being compiled, exported or traced by TorchScript."""
    return torch.compiler.is_compiling() or is_jit_tracing()


def may_be_stored() -> bool:
    """Whether the call goes into a graph that can be saved, and then run with or without grad."""
    return is_exporting() or is_jit_tracing()


def is_watched() -> bool:
    """Whether a compiler, a tracer or a mode has to see the call as an operator."""
    return bool(
        is_traced() or count_dispatch_modes() or torch.overrides.has_torch_function((_PROBE,))
    )


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on. Only then is a tensor's primal a new view."""
    return unpack_dual(_PROBE).primal is not _PROBE


@run_while_compiling
def is_transformed() -> bool:
    """Whether the call is under a transform of torch.func, or in forward mode."""
    return in_transform() or in_forward_mode()


@run_while_compiling  # the exporter may use the compiler, which takes PyTorch's function for False
def is_onnx_export() -> bool:
    """Whether either of the exporters is at work."""
    return torch.onnx.is_in_onnx_export()


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just memory on the CPU or a GPU: not a subclass, sparse or batched."""
    if type(tensor) not in _PLAIN or not (tensor.is_cpu or tensor.is_cuda):
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True
