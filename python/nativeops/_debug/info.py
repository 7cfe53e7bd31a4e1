"""What this build is, and what it finds on this machine."""

import functools
from dataclasses import dataclass
from typing import Any

from nativeops._core.library import VERSION, DeviceError, check, ffi, lib, library_path, text_of
from nativeops._core.place import HOST, Place
from nativeops._core.settings import PROCESS, simd_paths


@functools.cache  # making a context on a GPU is slow
def _context(**options: int) -> Any:
    options |= {"struct_size": ffi.sizeof("nops_context_options")}
    created = ffi.new("nops_context**")
    check(lib.nops_context_create(ffi.new("nops_context_options*", options), created))
    return created[0]


def describe_context(place: Place) -> Any:
    """The nops_context_info for a call in a place. Raises DeviceError if its GPU is unusable."""
    options = {"threads": place.settings.threads or PROCESS.threads, "simd": PROCESS.simd}
    if place.gpu >= 0:
        options |= {"backend": lib.NOPS_BACKEND_CUDA, "device": place.gpu}
        options["lstm_path"] = lib.NOPS_LSTM_PATH_NONE
    info = ffi.new("nops_context_info*", {"struct_size": ffi.sizeof("nops_context_info")})
    with place.current():
        check(lib.nops_context_describe(_context(**options), info))
    return info


def get_num_threads() -> int:
    """The most threads that a NumPy call made now would use: always 1 in a forked child."""
    return int(describe_context(HOST).threads)


def gpu_count() -> tuple[int, str | None]:
    """The number of GPUs, and why there is none."""
    count = ffi.new("int32_t*")
    if lib.nops_cuda_device_count(count):
        return 0, text_of(lib.nops_last_error())
    return count[0], None


@dataclass(frozen=True)
class BuildInfo:
    """The result of `build_info`. It prints as `nativeops info` does.

    Attributes:
        version: the library's "major.minor.patch".
        library: the path of the loaded libnativeops.
        simd: the SIMD path in use.
        simd_paths: all that this CPU can run.
        blas: the BLAS, its version and the core that it chose.
        threads: the most that a NumPy call uses.
        gpus: each GPU's name, or why it cannot be used.
        no_gpu_reason: why `gpus` is empty, else None.
    """

    version: str
    library: str
    simd: str
    simd_paths: tuple[str, ...]
    blas: str
    threads: int
    gpus: tuple[str, ...]
    no_gpu_reason: str | None

    def __str__(self) -> str:
        rows: list[tuple[str, Any]] = [
            ("version", self.version),
            ("library", self.library),
            ("SIMD path", f"{self.simd} (available: {', '.join(self.simd_paths)})"),
            ("BLAS", self.blas),
            ("threads", self.threads),
            *((f"GPU {index}", name) for index, name in enumerate(self.gpus)),
        ]
        if not self.gpus:
            rows.append(("GPUs", f"none: {self.no_gpu_reason}"))
        return "\n".join(f"{key + ':':<11}{value}" for key, value in rows)


def _gpu_name(device: int) -> str:
    try:
        return text_of(describe_context(Place(gpu=device)).device_name)
    except DeviceError as error:
        return f"unusable: {error}"


def build_info() -> BuildInfo:
    """The version, SIMD path, BLAS, threads and GPUs. It loads the CUDA driver if there is one."""
    cpu = describe_context(HOST)
    count, reason = gpu_count()
    return BuildInfo(
        version=VERSION,
        library=str(library_path()),
        simd=text_of(cpu.device_name),
        simd_paths=tuple(simd_paths()),
        blas=text_of(cpu.blas),
        threads=cpu.threads,
        gpus=tuple(_gpu_name(device) for device in range(count)),
        no_gpu_reason=reason,
    )
