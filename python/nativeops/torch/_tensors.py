"""Brings arguments into the dtypes and layouts that C takes. What fits already is not copied."""

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nativeops import _call, _convert
from nativeops._memory import Array

Integers: TypeAlias = Tensor | Array | Sequence[Any] | int

KINDS = tuple(_call.KINDS)
GATE_ORDERS = tuple(_call.GATE_ORDERS)
VARIANTS = tuple(_call.VARIANTS)

# The largest int32 that a float32 holds exactly. No length or label is that large.
_LARGEST_INDEX = 2**31 - 128


# ---- In front of an operator: differentiable, and traced by torch.compile ------------------------


@overload
def floats(name: str, value: Tensor, rank: int, like: Tensor | None = None) -> Tensor: ...
@overload
def floats(name: str, value: None, rank: int, like: Tensor) -> None: ...
def floats(name: str, value: Tensor | None, rank: int, like: Tensor | None = None) -> Tensor | None:
    """A float32 tensor. With `like` it is optional, and must be on that tensor's device."""
    if not isinstance(value, Tensor):
        if value is None and like is not None:
            return None
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimension(s), got shape {tuple(value.shape)}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but the input is on {like.device}")
    # An operator without a forward-mode formula would drop the tangent silently.
    if forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(
            f"{name} has a tangent, but nativeops has no forward-mode formula"
        )
    if value.dtype is torch.float32:
        return value
    if value.dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(
            f"{name} has dtype {value.dtype}, but nativeops computes in float32 and takes "
            "float32, float16 or bfloat16: convert it with .float()"
        )
    return value.float()


@overload
def as_tensor(name: str, value: Integers) -> Tensor: ...
@overload
def as_tensor(name: str, value: None) -> None: ...
def as_tensor(name: str, value: Integers | None) -> Tensor | None:
    """Lengths, labels or a mask as a tensor. The operator converts it further."""
    if value is None or isinstance(value, Tensor):
        return value
    try:
        return torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise TypeError(f"{name} cannot be read as a tensor: {error}") from None


def integer(name: str, value: Any) -> int:
    """An int that an operator's schema takes."""
    number = value if isinstance(value, int) else _convert.integer(name, value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is out of range: {number}")
    return number


def budget(max_scratch_bytes: int | None) -> int | None:
    """The optional limit on scratch."""
    if max_scratch_bytes is None:
        return None
    count = max_scratch_bytes
    if not isinstance(count, int):
        count = _convert.byte_count("max_scratch_bytes", count)
    return integer("max_scratch_bytes", min(count, 2**63 - 1))


def option(name: str, value: object, choices: Sequence[str]) -> str:
    """One of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


# ---- Inside an operator --------------------------------------------------------------------------


def rows(tensor: Tensor | None) -> Tensor | None:
    """The same values with a dense last axis."""
    if tensor is None or tensor.stride(-1) == 1:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def matrix(tensor: Tensor | None) -> Tensor | None:
    """The same values, row-major or column-major."""
    if tensor is None:
        return None
    (height, width), (down, across) = tensor.shape, tensor.stride()
    if (across == 1 and down >= width) or (down == 1 and across >= height):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def gradient_for(tensor: Tensor) -> Tensor:
    """An uninitialised gradient whose first two axes lie in memory as the tensor's do.

    Autograd then keeps it as the .grad of transposed weights or batch-major data, without a copy.
    """
    shape = tensor.shape
    if len(shape) > 1 and tensor.stride(0) < tensor.stride(1):
        strides = (1, shape[0]) if len(shape) == 2 else (shape[2], shape[0] * shape[2], 1)
        return tensor.new_empty_strided(shape, strides)
    return tensor.new_empty(shape)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device. The host waits for no upload that is safe without it."""
    if tensor.device == device:
        return tensor
    # Pageable memory is staged before the call returns; pinned memory would be read later.
    return tensor.to(device, non_blocking=tensor.is_cpu and not tensor.is_pinned())


def int32(name: str, tensor: Tensor) -> Tensor:
    """int32 on the tensor's own device. A value that would change is an error on the host.

    On a GPU it becomes a value that the kernels treat as out of range, so that nothing waits.
    """
    if tensor.dtype is torch.int32:
        return tensor
    if tensor.is_cpu:
        if tensor.dtype is torch.int64 and torch.equal(narrow := tensor.int(), tensor):
            return narrow
        exact = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
        return torch.from_numpy(_convert.integers(name, exact.numpy(force=True), None))
    if tensor.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got dtype bool")
    if tensor.is_floating_point():
        tensor = tensor.double().where(tensor == tensor.floor(), -1)
    elif tensor.dtype is not torch.int64:
        tensor = tensor.long()
    return tensor.clamp(-1, _LARGEST_INDEX).int()


def check_lengths(name: str, lengths: Tensor, limit: int) -> None:
    """Refuses host lengths outside 0..limit."""
    for index, length in enumerate(lengths.flatten().tolist()):
        if not 0 <= length <= limit:
            raise ValueError(f"{name}[{index}] is {length}, outside 0..{limit}")


def lengths_on(
    device: torch.device, name: str, lengths: Tensor | None, limit: int
) -> Tensor | None:
    """int32 lengths on a device. Those that are on the host are checked there."""
    if lengths is None:
        return None
    lengths = int32(name, lengths)
    if lengths.is_cpu and device.type != "cpu":
        check_lengths(name, lengths, limit)
    return to_device(lengths, device)


def mask_on(device: torch.device, mask: Tensor | None) -> Tensor | None:
    """A mask on a device, in one of C's dtypes. Zeros stay zeros and ones stay ones."""
    if mask is None:
        return None
    if mask.dtype is torch.bool:
        mask = mask.view(torch.uint8)
    elif mask.dtype not in (torch.float32, torch.int32, torch.uint8):
        mask = 2 * (mask != 0).int() - (mask == 1).int()
    return to_device(mask, device)
