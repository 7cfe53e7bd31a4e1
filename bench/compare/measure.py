"""Runs the contenders of a workload: agreement, interleaved timing, memory and ceilings."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

Results = Mapping[str, Tensor]

OURS = "nativeops"
MIN_ROUNDS = 5
MAX_ROUNDS = 101
# A contender that takes longer than this joins only a few of the rounds.
SLOW_SECONDS = 1.0
SLOW_ROUNDS = 3
# A call shorter than this is not timed alone, but in a run of calls that lasts RUN_SECONDS.
SHORT_SECONDS = 1e-3
RUN_SECONDS = 0.02
# A run that starts cold follows an untimed one, unless one call takes longer than this.
WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    """One way to do a workload. Only `run` is timed; `results` names what it returned."""

    run: Callable[[], Any]
    results: Callable[[Any], Results] | None  # None for a variant that computes something else
    # The workload's size over the size that this contender is given. Its time is multiplied by it.
    scale: float = 1.0
    # In place of the workload's tolerances, for a contender of another precision.
    tolerance: float | None = None


@dataclass(frozen=True)
class Pairing:
    """A ratio to report: the time of the fastest of `peers` over that of `ours`."""

    peers: tuple[str, ...]
    ours: str = OURS
    has_ceiling: bool = True  # whether the workload's floor holds for `ours`


@dataclass(frozen=True)
class Workload:
    """Contenders that compute the same results from the same inputs."""

    shape: str
    contenders: Mapping[str, Contender]
    pairings: tuple[Pairing, ...]
    # For each result, how far contenders may lie apart, relative to its 2-norm.
    tolerances: Mapping[str, float]
    # Gives the float64 results by which `error` judges a contender's.
    reference: Callable[[], Results]
    error: Callable[[Results, Results], float | None]
    # The least time in which this machine could do the work, where there is a measure of it.
    floor_seconds: Callable[[], float | None]
    # Whether a contender has a thread pool of its own, which would spin into the others' time.
    separate_pools: bool = False


@dataclass(frozen=True)
class Figures:
    """What was measured of one contender."""

    name: str
    seconds: float
    runs: int
    peak_bytes: int | None
    error: float | None


@dataclass(frozen=True)
class Row:
    """One pairing of one workload."""

    workload: str
    shape: str
    ours: Figures
    peer: Figures
    ratio: float
    ceiling_share: float | None


class DisagreementError(Exception):
    """Two contenders gave different results, so their times say nothing."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The 2-norm of the difference over that of `expected`."""
    expected = expected.double()
    return float((actual.double() - expected).norm() / expected.norm().clamp(min=1e-20))


def seconds_of(run: Callable[[], Any]) -> float:
    """The time of one call, freeing its results included."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def best_seconds(run: Callable[[], Any]) -> float:
    """The shortest of a few calls."""
    return min(seconds_of(run) for _ in range(6))


@cache
def sgemm_flops() -> float:
    """The best rate of a large float32 product among NumPy's BLAS, PyTorch's and oneDNN."""
    size = 2048
    a, b = torch.randn(2, size, size)
    products: list[Callable[[], Any]] = [lambda: a @ b, lambda: np.matmul(a.numpy(), b.numpy())]
    if torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(blocked, b))
    return 2 * size**3 / min(best_seconds(product) for product in products)


def copy_seconds(tensor: Tensor) -> float:
    """The time to read `tensor` and to write as much to memory that is already mapped."""
    copy = torch.empty_like(tensor)
    return best_seconds(lambda: copy.copy_(tensor.detach()))


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024


def _with_peak_bytes(run: Callable[[], Any]) -> tuple[Any, int | None]:
    """Calls `run`, and gives how far resident memory rose, where Linux and glibc can tell."""
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (AttributeError, OSError):
        return run(), None
    before = _status_bytes("VmRSS")
    return run(), max(0, _status_bytes("VmHWM") - before)


def _peak_bytes(run: Callable[[], Any]) -> int | None:
    # A new thread has none of the scratch that libraries keep per thread, so that counts too.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_with_peak_bytes, run).result()[1]


def _check_agreement(workload: Workload, results: Mapping[str, Results]) -> None:
    for name, theirs in results.items():
        shared = theirs.keys() & results[OURS].keys()
        if not shared:
            raise DisagreementError(f"{name} and {OURS} have no result in common")
        for key in shared:
            distance = relative_error(theirs[key], results[OURS][key])
            if not distance <= (workload.contenders[name].tolerance or workload.tolerances[key]):
                raise DisagreementError(
                    f"{name} and {OURS} differ in {key} by {distance:.1e} at {workload.shape}"
                )


def _wait_for_threads_to_sleep() -> None:
    """Returns once the process is idle, or after a second if its threads never stop spinning."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 1e-3:
            return


def _seconds_in_a_row(run: Callable[[], Any]) -> float:
    """The mean time of as many calls as fill RUN_SECONDS."""
    calls, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < RUN_SECONDS:
        run()
        calls, elapsed = calls + 1, time.perf_counter() - start
    return elapsed / calls


def _interleaved(
    workload: Workload, warm: Mapping[str, float], repeats: int | None, budget_seconds: float
) -> dict[str, list[float]]:
    runs = {name: contender.run for name, contender in workload.contenders.items()}
    fast = {name: seconds_of(run) for name, run in runs.items() if warm[name] < SLOW_SECONDS}
    in_a_row = workload.separate_pools or any(each < SHORT_SECONDS for each in fast.values())

    def turn(name: str) -> float:
        if workload.separate_pools:
            _wait_for_threads_to_sleep()
        if not in_a_row:
            return seconds_of(runs[name])
        first = _seconds_in_a_row(runs[name])
        return first if first > WARM_UP_SECONDS else _seconds_in_a_row(runs[name])

    rounds = repeats or MIN_ROUNDS
    if fast and not repeats:
        round_seconds = seconds_of(lambda: [turn(name) for name in fast])
        rounds = min(max(int(budget_seconds / round_seconds), MIN_ROUNDS), MAX_ROUNDS)
    slow_rounds = {rounds * k // SLOW_ROUNDS for k in range(SLOW_ROUNDS)}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in runs if index in slow_rounds else fast:
            times[name].append(turn(name))
    return times


def measure(
    name: str, workload: Workload, *, repeats: int | None, budget_seconds: float, times_only: bool
) -> list[Row]:
    """Gives a row per pairing. Without `repeats`, the rounds take about `budget_seconds`."""
    contenders = workload.contenders
    warm, results = {}, {}
    for key, contender in contenders.items():
        start = time.perf_counter()
        returned = contender.run()
        warm[key] = time.perf_counter() - start
        if contender.results:
            results[key] = contender.results(returned)
    _check_agreement(workload, results)

    errors, peaks = {}, {}
    if not times_only:
        reference = workload.reference()
        errors = {key: workload.error(results[key], reference) for key in results}
        peaks = {key: _peak_bytes(contender.run) for key, contender in contenders.items()}
    results.clear()

    figures = {
        key: Figures(
            key,
            statistics.median(times) * contenders[key].scale,
            len(times),
            peaks.get(key),
            errors.get(key),
        )
        for key, times in _interleaved(workload, warm, repeats, budget_seconds).items()
    }

    floor = None if times_only else workload.floor_seconds()
    rows = []
    for pairing in workload.pairings:
        ours = figures[pairing.ours]
        peer = min((figures[key] for key in pairing.peers), key=lambda each: each.seconds)
        ratio = peer.seconds / ours.seconds
        share = floor / ours.seconds if floor is not None and pairing.has_ceiling else None
        rows.append(Row(name, workload.shape, ours, peer, ratio, share))
    return rows
