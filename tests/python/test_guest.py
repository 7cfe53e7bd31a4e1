"""The library as a guest: exit, many callers, memory limits and crowded cores.

Each test has a process of its own, which a fault would crash or hang.
"""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import nativeops
from nativeops import capi
from support import python

needs_two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
# More threads than cores, as a larger machine would run them.
MANY_THREADS = {"NATIVEOPS_OVERSUBSCRIBE": "1"}

PRELUDE = """
import os, resource, sys, threading, time
import numpy as np
import nativeops

def lstm(T, B, I, H, **options):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((T, B, I), np.float32)
    w_in, w = (rng.standard_normal((n, 4 * H), np.float32) / n**0.5 for n in (I, H))
    return lambda: nativeops.lstm2(x, w, w_in=w_in, **options)

def d_w(result):
    return result.backward(d_y=result.y).d_w

def limit_memory(mebibytes, kind="RLIMIT_AS"):
    with open("/proc/self/statm") as statm:
        pages = statm.read().split()[0 if kind == "RLIMIT_AS" else 5]
    used = int(pages) * resource.getpagesize()
    resource.setrlimit(getattr(resource, kind), (used + (mebibytes << 20),) * 2)

def sleeps_in(call):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    call()
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
"""


def run(program, *arguments, env=None):
    # NumPy's thread pool stays out of it, and OpenBLAS is used even on a CPU that it does not know.
    variables = {"OPENBLAS_NUM_THREADS": "1"} | (env or {})
    if "avx2" in nativeops.build_info().simd_paths:
        variables |= {"NATIVEOPS_SIMD": "avx2", "OPENBLAS_CORETYPE": "Haswell"}
    return python("-c", PRELUDE + program, *arguments, env=variables, timeout=120).stdout


EXIT = """
import ctypes
result = lstm(64, 32, 2048, 512)()
def work():
    while True:
        d_w(result)
threading.Thread(target=work, daemon=True).start()
time.sleep(float(sys.argv[1]))
# The process lingers after the libraries' destructors, while the C library flushes this stream.
libc = ctypes.CDLL(None)
libc.popen.restype = libc.malloc.restype = ctypes.c_void_p
stream = ctypes.c_void_p(libc.popen(b"sleep 1; cat > /dev/null", b"w"))
libc.setvbuf(stream, ctypes.c_void_p(libc.malloc(1 << 20)), 0, 1 << 20)
libc.fputs(b"x" * 200_000, stream)
"""


@pytest.mark.parametrize("seconds", [0.05, 0.2])
def test_exit_during_backward(seconds):
    run(EXIT, seconds)


MANY_CALLERS = """
from concurrent.futures import ThreadPoolExecutor
nativeops.set_num_threads(16)
result = lstm(2, 512, 2048, 512)()
expected = d_w(result)
with ThreadPoolExecutor(16) as pool:
    for found in pool.map(d_w, [result] * 16):
        np.testing.assert_array_equal(found, expected)
"""


def test_many_callers_with_many_threads_each():
    run(MANY_CALLERS, env=MANY_THREADS)


LATE_LIMIT = """
nativeops.set_num_threads(2)
result = lstm(50, 8, 64, 64)()
limit_memory(int(sys.argv[1]), sys.argv[2])
print(np.linalg.norm(d_w(result)))
"""


@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_memory_limit_between_forward_and_backward(kind):
    expected = float(run(LATE_LIMIT, 1 << 20, kind))
    assert float(run(LATE_LIMIT, 100, kind)) == pytest.approx(expected, rel=1e-5)


NO_ROOM_FOR_THREADS = """
from concurrent.futures import ThreadPoolExecutor
call = lstm(20, 32, 64, 128, training=False)
nativeops.set_num_threads(1)
expected = call().y
with ThreadPoolExecutor(4) as pool:
    started = threading.Barrier(4)
    list(pool.map(lambda _: (started.wait(), call()), range(4)))
    nativeops.set_num_threads(16)
    limit_memory(int(sys.argv[1]))
    for result in pool.map(lambda _: call(), range(12)):
        np.testing.assert_array_equal(result.y, expected)
"""


@pytest.mark.parametrize(
    ("mebibytes", "variables"),
    [(60, {}), (300, {}), (60, {"OMP_STACKSIZE": "100M"}), (200, {"GOMP_STACKSIZE": "131072"})],
)
def test_a_call_takes_fewer_threads_where_their_stacks_do_not_fit(mebibytes, variables):
    run(NO_ROOM_FOR_THREADS, mebibytes, env=MANY_THREADS | variables)


# Threads that share a core must sleep to let each other run, so sleeps tell what times would.
ONE_CORE = """
nativeops.set_num_threads(2)
call = lstm(200, 1, 256, 256, training=False)
call()
core = min(os.sched_getaffinity(0))
for thread in os.listdir("/proc/self/task"):
    os.sched_setaffinity(int(thread), {core})
print(max(sleeps_in(call) for _ in range(5)))
"""


@needs_two_cores
@pytest.mark.parametrize("policy", ["active", "passive"])
def test_threads_on_one_core_do_not_take_turns_on_every_frame(policy):
    assert int(run(ONE_CORE, env={"OMP_WAIT_POLICY": policy})) < 50


PASSIVE = """
nativeops.set_num_threads(2)
call = lstm(100, 1, 8, 1024, training=False)
print(min(sleeps_in(call) for _ in range(5)))
"""


@needs_two_cores
def test_passive_threads_sleep_at_each_frames_barrier():
    assert int(run(PASSIVE, env={"OMP_WAIT_POLICY": "passive"})) > 80


ASKS_FOR_AVX2 = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).nops_simd_supported(2))"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu on x86"
)
@pytest.mark.parametrize("lacking", ["", "f16c", "fma", "bmi2", "avx2", "sse4.2"])
def test_the_avx2_path_needs_every_feature_that_it_is_compiled_with(lacking):
    cpu = "Haswell" + (f",-{lacking}" if lacking else "")
    program = [os.path.realpath(sys.executable), "-ISc", ASKS_FOR_AVX2, capi.library_path()]
    answer = subprocess.run(["qemu-x86_64", "-cpu", cpu, *program], capture_output=True, check=True)
    assert int(answer.stdout) == (not lacking)
