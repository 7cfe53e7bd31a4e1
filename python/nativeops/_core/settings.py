"""The settings that hold for the whole process: threads, SIMD path and checked mode."""

import contextlib
import ctypes
import operator
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from nativeops._core.library import EXTENSION_PATH, lib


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
        self.is_forked = _imported_after_fork()
        # One entry per open `checked` block; appending and popping are atomic.
        self.checks = [True] if env_flag("NATIVEOPS_CHECK") else []
        self.shims: list[ctypes.CDLL] = []
        self._publishing = threading.Lock()

    def publish(self) -> None:
        """Passes the settings on to the shims, which make the C contexts."""
        with self._publishing:  # so that an older state cannot arrive last
            threads = 1 if self.is_forked else self.threads
            for shim in self.shims:
                shim.nops_shim_configure(threads, self.simd, bool(self.checks))


PROCESS = _Settings()


def open_shim(path: Path) -> ctypes.CDLL:
    """Loads a shim, which follows the settings from then on."""
    shim = ctypes.CDLL(str(path))
    PROCESS.shims.append(shim)
    PROCESS.publish()
    return shim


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
    PROCESS.threads = count
    PROCESS.publish()


def is_checked() -> bool:
    """Whether the checked mode is on."""
    return bool(PROCESS.checks)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Makes calls raise NotFiniteError on the first NaN, or infinity where none is allowed.

    The message names the operation, the argument and the index. Padding is not looked at. The
    mode holds for every thread, so that it reaches those on which PyTorch runs backward.
    """
    PROCESS.checks.append(True)
    try:
        PROCESS.publish()
        yield
    finally:
        PROCESS.checks.pop()
        PROCESS.publish()


open_shim(EXTENSION_PATH)
