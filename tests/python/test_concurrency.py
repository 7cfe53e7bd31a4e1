"""Threads, the GIL, forks and memory."""

import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import nativeops
from nativeops._core import calls
from nativeops._core.library import extension
from support import ctc_inputs, lstm_inputs, python


@pytest.fixture(autouse=True)
def two_threads():
    nativeops.set_num_threads(2)
    yield
    nativeops.set_num_threads(0)


def test_set_num_threads():
    assert nativeops.get_num_threads() == nativeops.build_info().threads == 2
    nativeops.set_num_threads(1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(nativeops.get_num_threads).result() == 1


def test_threads_that_share_inputs_get_the_bits_of_a_serial_run(rng):
    z, w = lstm_inputs(rng, 40, 8, 48)
    scores, targets, lengths, target_lens = ctc_inputs(rng, 200, 8, 20, 30)
    trained = nativeops.lstm2(z, w)

    def work(fsa, frames):
        with pytest.raises(ValueError, match=f"{frames + 100}"):  # each thread gets its own message
            nativeops.lstm2(z, w, start=frames + 100)
        return (
            nativeops.lstm2(z[:frames], w).y,
            trained.backward(trained.y * frames).d_w,
            nativeops.full_sum(scores, fsa, lengths - frames, kind="logits").d_scores,
        )

    expected = [work(nativeops.ctc_fsa(targets, target_lens), frames) for frames in range(24)]
    unprepared = nativeops.ctc_fsa(targets, target_lens)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(work, [unprepared] * 24, range(24))), expected)


def test_the_gil_is_released(rng, monkeypatch):
    """With forced switches off, another thread can only see `inside` set if C lets go."""
    inside, seen, done = [], [], threading.Event()

    def watched(*arguments):
        inside.append(True)
        results = extension.run(*arguments)
        inside.clear()
        return results

    def watch():
        while not done.is_set():
            seen.extend(inside)
            time.sleep(0.0001)

    monkeypatch.setattr(calls, "extension", SimpleNamespace(run=watched))
    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    z, w = lstm_inputs(rng, 200, 8, 128)
    sys.setswitchinterval(1000)
    watcher.start()
    try:
        for _ in range(2000):
            if not seen:
                nativeops.lstm2(z, w)
    finally:
        done.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert seen


def alignment_of(index):
    scores, targets, lengths, target_lens = ctc_inputs(np.random.default_rng(index), 300, 8, 20, 40)
    fsa = nativeops.ctc_fsa(targets, target_lens)
    posteriors = nativeops.full_sum(scores, fsa, lengths, kind="logits", posteriors=True).posteriors
    return fsa, posteriors, nativeops.get_num_threads()


class Alignments(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return alignment_of(index)


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_forked_dataloader_workers():
    expected = [alignment_of(index) for index in range(4)]  # starts the parent's workers
    loader = torch.utils.data.DataLoader(
        Alignments(),
        None,
        sampler=range(4),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=600,
    )
    for (fsa, posteriors, threads), truth in zip(loader, expected, strict=True):
        np.testing.assert_array_equal(fsa.edges, truth[0].edges)
        np.testing.assert_array_equal(posteriors, truth[1])
        assert (threads, truth[2]) == (1, 2)


LATE_IMPORT = """
import ctypes, multiprocessing, sys

def child():
    import nativeops, numpy
    nativeops.set_num_threads(2)
    y = nativeops.lstm2(numpy.ones((100, 16, 512)), numpy.zeros((128, 512))).y
    return nativeops.get_num_threads(), round(float(y[0, 0, 0]), 4)

if __name__ == "__main__":
    # Another library's parallel region leaves OpenMP with workers that a forked child lacks.
    body = ctypes.CDLL(None).getpid
    ctypes.CDLL("libgomp.so.1").GOMP_parallel(body, None, 2, 0)
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(*pool.apply(child))
"""


@pytest.mark.parametrize(("method", "threads"), [("fork", 1), ("spawn", 2)])
def test_a_child_that_imports_late(tmp_path, method, threads):
    (tmp_path / "late.py").write_text(LATE_IMPORT)
    assert python(tmp_path / "late.py", method).stdout.split() == [str(threads), "0.3696"]


def test_calls_leave_nothing_behind(rng):
    z, w = lstm_inputs(rng)
    scores, targets, lengths, target_lens = ctc_inputs(rng)

    def calls(count):
        for _ in range(count):
            nativeops.lstm2(z, w).backward()
            nativeops.viterbi(scores, nativeops.ctc_fsa(targets, target_lens), lengths, kind="cost")
            try:
                nativeops.lstm2(z, w, start=99)
            except ValueError:
                continue
            raise AssertionError("a bad start was taken")
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        warm = calls(3000)  # fills Python's free lists, which hold 2000 tuples of each size
        assert calls(1000) - warm < 50_000
    finally:
        tracemalloc.stop()


LIMITED = """
import resource, numpy
with open("/proc/self/statm") as statm:
    used = int(statm.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
import nativeops
result = nativeops.lstm2(numpy.ones((50, 8, 256)), numpy.full((64, 256), 0.01))
print(result.backward(d_y=result.y).d_w.all(), nativeops.build_info().blas)
"""


def test_a_limited_address_space_hangs_neither_loading_nor_backward():
    variables = {"OMP_NUM_THREADS": "2", "MALLOC_ARENA_MAX": "1"}
    assert python("-c", LIMITED, env=variables).stdout.startswith("True built-in")
