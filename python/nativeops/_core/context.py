"""Each thread's C contexts, and the process-wide settings that choose among them."""

import contextlib
import ctypes
import functools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nativeops._core.library import check, ffi, lib
from nativeops._core.place import CPU, HOST, Place


def simd_paths() -> dict[str, int]:
    """The paths that this build and this CPU can run, best first."""
    names = ("avx512", "avx2", "neon", "scalar")
    codes = {name: getattr(lib, f"NOPS_SIMD_{name.upper()}") for name in names}
    return {name: code for name, code in codes.items() if lib.nops_simd_supported(code)}


def env_flag(name: str) -> bool:
    """Whether an environment variable is set to something that means yes."""
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def _simd_from_environment() -> int:
    name = os.environ.get("NATIVEOPS_SIMD", "").strip().lower()
    if name and name not in simd_paths():
        raise ValueError(f"NATIVEOPS_SIMD is {name!r}; this CPU runs {', '.join(simd_paths())}")
    return simd_paths().get(name, 0)


def _imported_after_fork() -> bool:
    """Whether this process is a fork, whose parent may have started OpenMP's workers.

    They do not exist in the child, which would wait for them forever. The library sees forks
    only once it is loaded, so earlier ones are found here.
    """
    with contextlib.suppress(OSError, ValueError, IndexError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & 0x40:  # PF_FORKNOEXEC
            return True
    multiprocessing = sys.modules.get("multiprocessing")
    is_child = multiprocessing is not None and multiprocessing.parent_process() is not None
    return is_child and "--multiprocessing-fork" not in sys.orig_argv  # which marks a spawned one


class _Settings:
    def __init__(self) -> None:
        self.threads = 0
        self.simd = _simd_from_environment()
        self.forked = _imported_after_fork()
        # One entry per open `checked` block; appending and popping are atomic.
        self.checks = [True] if env_flag("NATIVEOPS_CHECK") else []
        self.followers: list[Callable[[int, int, bool], None]] = []
        self._publishing = threading.Lock()

    def publish(self) -> None:
        for follower in self.followers:
            with self._publishing:  # so that an older state cannot arrive last
                follower(1 if self.forked else self.threads, self.simd, bool(self.checks))


# The contexts of threads that have ended, by options. Making or destroying a CUDA context is slow
# and is not allowed during a graph capture, so new threads take these first.
_idle: dict[tuple[int, ...], list[Any]] = {}


def _hand_back(by_options: dict[tuple[int, ...], Any]) -> None:
    for key, context in by_options.items():
        _idle.setdefault(key, []).append(context)


class _ThreadLife:
    """Lives as long as one thread's local data."""


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.by_options: dict[tuple[int, ...], Any] = {}
        self.life = _ThreadLife()
        weakref.finalize(self.life, _hand_back, self.by_options).atexit = False


_settings = _Settings()
_contexts = _Contexts()
_OPTIONS = ("backend", "device", "threads", "simd", "allow_tf32", "lstm_path", "checked")
_INFO, _INFO_BYTES = ffi.typeof("nops_context_info*"), ffi.sizeof("nops_context_info")


@functools.cache
def load_pips_cublas() -> None:
    """The library asks for cuBLAS by name, which finds pip's copy only once that is loaded."""
    for folder in sys.path:
        for path in sorted(Path(folder).glob("nvidia/*/lib/libcublas.so.*"), reverse=True):
            with contextlib.suppress(OSError):  # then C tries the system's, and names the cause
                ctypes.CDLL(str(path))
                return


def _unused_context(place: Place, key: tuple[int, ...]) -> Any:
    with contextlib.suppress(KeyError, IndexError):
        return _idle[key].pop()
    options = ffi.new("nops_context_options*", dict(zip(_OPTIONS, key, strict=True)))
    options.struct_size = ffi.sizeof("nops_context_options")
    created = ffi.new("nops_context**")
    if place.backend != CPU and options.lstm_path != lib.NOPS_LSTM_PATH_NONE:
        load_pips_cublas()
    with place.current():
        check(lib.nops_context_create(options, created))
    return ffi.gc(created[0], lib.nops_context_destroy)


def _options(place: Place, checking: bool | None, with_blas: bool) -> tuple[int, ...]:
    return (
        place.backend,
        place.device,
        1 if _settings.forked else place.threads or _settings.threads,
        place.simd or _settings.simd,
        place.allow_tf32,
        place.lstm_path if with_blas or place.backend == CPU else lib.NOPS_LSTM_PATH_NONE,
        bool(_settings.checks) if checking is None else checking,
    )


def settings_for(place: Place) -> tuple[int, ...]:
    """All that a call's context and sizes depend on, beside its arguments."""
    options = _options(place, None, True)
    if options[2] or place.backend != CPU:
        return options
    return (*options, describe_context(place).threads)  # OpenMP's default, which may be changed


def context_for(place: Place, checking: bool | None = None, with_blas: bool = False) -> Any:
    """The calling thread's nops_context for a place. `checking` overrides the checked mode.

    On a GPU it has cuBLAS only `with_blas`.
    """
    key = _options(place, checking, with_blas)
    context = _contexts.by_options.get(key)
    if context is None:
        context = _contexts.by_options[key] = _unused_context(place, key)
    return context


def describe_context(place: Place) -> Any:
    """The nops_context_info of a place."""
    info = ffi.new(_INFO)
    info.struct_size = _INFO_BYTES
    check(lib.nops_context_describe(context_for(place), info))
    return info


def follow_settings(follower: Callable[[int, int, bool], None]) -> None:
    """Gives the threads, SIMD path and checked mode to a shim, now and after each change."""
    _settings.followers.append(follower)
    _settings.publish()


def set_num_threads(n: int) -> None:
    """Sets the most threads that a NumPy, TensorFlow or JAX call uses, for the whole process.

    0 restores OpenMP's default. The PyTorch adapter follows `torch.set_num_threads` instead.
    """
    try:
        count = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, got {n!r}") from None
    if not 0 <= count < 2**31:
        raise ValueError(f"n must be a thread count, or 0 for OpenMP's default, got {count}")
    _settings.threads = count
    _settings.publish()


def get_num_threads() -> int:
    """The most threads that a NumPy call made now would use: always 1 in a forked child."""
    return int(describe_context(HOST).threads)


def is_checked() -> bool:
    """Whether the checked mode is on."""
    return bool(_settings.checks)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Makes calls raise NotFiniteError on the first NaN, or infinity where none is allowed.

    The message names the operation, the argument and the index. Padding is not looked at. The
    mode holds for every thread, so that it reaches those on which PyTorch runs backward.
    """
    _settings.checks.append(True)
    try:
        _settings.publish()
        yield
    finally:
        _settings.checks.pop()
        _settings.publish()
