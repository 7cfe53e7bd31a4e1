"""Shows PyTorch's tensors, threads, streams and allocator to the call layer."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nativeops._core.convert import choice
from nativeops._core.descriptions import DTYPES, Argument
from nativeops._core.library import lib
from nativeops._core.memory import Array
from nativeops._core.place import CPU, CUDA, CUDA_MEMORY, HOST_MEMORY, Description, Place
from nativeops.torch._tensors import TORCH_DTYPES, as_mask, check_range, int32, to_device

_CPU = torch.device("cpu")
# What torch.compile's own code checks and allocates with. It does not import the compiler.
_GUARDS: Any = torch._C._dynamo.guards
_CODES = {dtype: DTYPES[name] for name, dtype in TORCH_DTYPES.items()}
_LSTM_PATHS = {
    "default": lib.NOPS_LSTM_PATH_DEFAULT,
    "per_frame": lib.NOPS_LSTM_PATH_PER_FRAME,
    "persistent": lib.NOPS_LSTM_PATH_PERSISTENT,
}

# From this size on, a tensor holds a whole huge page wherever it starts.
_HUGE_BYTES = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def advise_huge_pages(tensor: Tensor) -> None:
    """Asks for huge pages under a new, dense tensor. The kernel is free to decline.

    Faulting in a large gradient 4 KiB at a time takes longer than computing it.
    """
    if tensor.nbytes >= _HUGE_BYTES and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        pages = (tensor.nbytes - skipped) // mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, pages * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is just memory: not a subclass, sparse, or the wrapper of a transform."""
    is_subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    return not (is_subclass or tensor.is_meta) and torch._C._has_storage(tensor)


class TorchPlace(Place):
    """One call's device, with PyTorch's thread count or current stream.

    With `rounds_gradients`, the gradient of a 16-bit input has its dtype, not float32.
    """

    library = "torch"
    cuda_lstm_path = _LSTM_PATHS["default"]

    def __init__(self, device: torch.device, rounds_gradients: bool = False) -> None:
        self.torch_device, self.rounds_gradients = device, rounds_gradients
        if device != _CPU and device.type == "cuda":  # reading `type` is slow
            self.backend, self.device = CUDA, device.index
            self.allow_tf32 = _allows_tf32()
            self.lstm_path = self.cuda_lstm_path
        else:
            self.threads = torch.get_num_threads()

    def stream(self) -> int:
        return int(torch.cuda.current_stream(self.torch_device).cuda_stream)

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.backend == CUDA else super().current()

    def convert(self, argument: Argument, value: Tensor) -> Tensor:
        if argument.holds == "integers":
            return to_device(argument.name, int32(argument.name, value), self.torch_device)
        if argument.holds == "mask":
            return to_device(argument.name, as_mask(value), self.torch_device)
        if argument.is_strided or argument.fits(value.shape, value.stride()):
            return value
        return value.clone(memory_format=torch.contiguous_format)

    def check_lengths(self, name: str, lengths: Tensor | None, limit: int) -> None:
        """Refuses bad lengths on their way to a GPU, where C could only set a status."""
        if self.backend != CPU and lengths is not None and lengths.is_cpu:
            check_range(name, int32(name, lengths), limit)

    def describe(self, array: Any) -> Description:
        memory = HOST_MEMORY if array.is_cpu else CUDA_MEMORY
        return array.data_ptr(), _CODES[array.dtype], memory, array.shape, array.stride()

    def empty(self, argument: Argument, shape: Sequence[int], like: Tensor | None) -> Tensor:
        dtype = TORCH_DTYPES[argument.dtypes[0]]
        if like is None:
            return torch.empty(*shape, dtype=dtype, device=self.torch_device)
        return self.gradient_for(like, shape, like.dtype if self.rounds_gradients else dtype)

    @staticmethod
    def gradient_for(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """An uninitialised gradient whose first two axes lie in memory as its input's do.

        Autograd then keeps it as the .grad of transposed weights or batch-major data, uncopied.
        """
        if len(shape) in (2, 3) and like.stride(0) < like.stride(1):
            strides = (1, shape[0]) if len(shape) == 2 else (shape[2], shape[0] * shape[2], 1)
            return like.new_empty_strided(shape, strides, dtype=dtype)
        return like.new_empty(shape, dtype=dtype)

    def allocate(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.torch_device)

    @staticmethod
    def addresses(arrays: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, arrays))

    def guard(self, arrays: Sequence[Tensor]) -> Callable[..., bool] | None:
        if not all(map(is_plain, arrays)):
            return None
        # It compares dtypes, devices, shapes, strides and dispatch keys, such as a lazy negation.
        guards = _GUARDS.TensorGuards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        return guards.check  # type: ignore[no-any-return]

    def allocator(self, result: Tensor) -> Callable[[], Tensor] | None:
        layout = tuple(result.shape), result.stride()
        if not result.is_cpu:
            return partial(torch.empty_strided, *layout, dtype=result.dtype, device=result.device)
        if result.nbytes >= _HUGE_BYTES:  # it needs advise_huge_pages, and its call is not small
            return None
        return partial(_GUARDS._empty_strided_cpu, *layout, result.dtype)

    def from_numpy(self, array: Array) -> Tensor:
        if self.backend != CPU and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "automata cannot be sent to the GPU while a CUDA graph is being captured: use the "
                "Fsa once before the capture, and full_sum in place of fast_baum_welch"
            )
        return torch.from_numpy(array).to(self.torch_device)


def _allows_tf32() -> bool:
    # Once a program has set the newer flag, PyTorch refuses to read the older one.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else bool(precision == "tf32")


def set_cuda_lstm_path(path: str) -> None:
    """Chooses how LSTMs run on a GPU, for the whole process.

    Args:
        path: "per_frame" for a matrix product and a kernel per frame, "persistent" for the whole
            time loop in one launch where the weights fit on chip, or "default".
    """
    TorchPlace.cuda_lstm_path = choice("path", path, _LSTM_PATHS)
