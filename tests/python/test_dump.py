"""Dump files, whole and damaged."""

import contextlib
import gzip
import os
import shutil
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import nativeops
from support import VECTORS, peak_bytes


def dump(dtype=b"float32", item_size=4, shape=(2, 3), data=bytes(24), rank=None, length=None):
    """A dump file, written from the format's description."""
    rank, length = len(shape) if rank is None else rank, len(data) if length is None else length
    strings = b"".join(struct.pack("<Q", len(s)) + s for s in (b"NativeOp_dump", dtype))
    return strings + struct.pack(f"<{len(shape) + 3}Q", item_size, rank, *shape, length) + data


def load_within_a_megabyte(path):
    def load():
        with contextlib.suppress(ValueError):
            nativeops.load_dump(path)

    # One of Python's own tables may grow during a load, but not during two.
    assert any(peak_bytes(load) < 1 << 20 for _ in range(2))
    return nativeops.load_dump(path)


dtypes = st.sampled_from(["<f4", ">f4", "f8", "f2", "i4", ">i8", "i1", "u1", "u2", "?"])


@given(hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=3)))
def test_round_trip(tmp_path, array):
    nativeops.save_dump(tmp_path / "a.dump", array.T)
    loaded = nativeops.load_dump(tmp_path / "a.dump")
    assert (loaded.dtype.name, loaded.shape) == (array.dtype.name, array.T.shape)
    np.testing.assert_array_equal(loaded, array.T)
    assert loaded.flags.writeable


@pytest.mark.parametrize("name", ["am_scores", "edges"])
def test_it_writes_returnns_bytes(tmp_path, name):
    original = VECTORS / f"dump/cyclic_{name}.dump"
    nativeops.save_dump(tmp_path / "copy.dump", nativeops.load_dump(original))
    assert (tmp_path / "copy.dump").read_bytes() == original.read_bytes()


@pytest.mark.parametrize("name", [b"float", b"float32"])
def test_both_names_of_float32(tmp_path, name):
    (tmp_path / "a.dump").write_bytes(dump(name, data=struct.pack("<6f", *range(6))))
    assert nativeops.load_dump(tmp_path / "a.dump").tolist() == [[0, 1, 2], [3, 4, 5]]


LIES = {
    "not a dump file": b"\x93NUMPY" + bytes(99),
    "gzip": gzip.compress(dump()),
    "unknown dtype 'object'": dump(b"object", 8),
    "name is said to be": dump()[:21] + struct.pack("<Q", 2**60),
    "item size is 8": dump(item_size=8),
    "rank is 1099511627776": dump(rank=2**40),
    "states 24 bytes of data, but": dump(shape=(2**20, 2**20)),
    "states 0 bytes of data, but": dump(shape=(2**62, 4), data=b""),  # wraps to 0 in 64 bits
    "truncated: 24 of its 4294967296 bytes": dump(shape=(2**30,), length=2**32),
    "too large": dump(shape=(0, 2**63), data=b""),
    "3 unexpected bytes": dump() + b"abc",
}


@pytest.mark.parametrize("message", LIES)
def test_a_lying_file(tmp_path, message):
    (tmp_path / "a.dump").write_bytes(LIES[message])
    with pytest.raises(ValueError, match=rf"a\.dump: .*{message}"):
        load_within_a_megabyte(tmp_path / "a.dump")


def test_every_truncation(tmp_path):
    for size in range(len(dump())):
        (tmp_path / "a.dump").write_bytes(dump()[:size])
        with pytest.raises(ValueError, match="truncated"):
            nativeops.load_dump(tmp_path / "a.dump")


words = st.integers(0, 2**64 - 1) | st.integers(0, 40)
patches = st.binary(max_size=3) | words.map(lambda word: struct.pack("<Q", word))
places = st.integers(0, 99) | st.sampled_from([0, 21, 36, 44, 52, 60, 68])  # the header's numbers


@settings(max_examples=10 * settings.default.max_examples)
@given(st.lists(st.tuples(places, patches, st.booleans()), min_size=1, max_size=4))
def test_fuzzed_files_load_or_are_refused(tmp_path, edits):
    content = bytearray(dump())
    for at, patch, insert in edits:
        content[at : at if insert else at + len(patch)] = patch
    (tmp_path / "a.dump").write_bytes(content)
    try:
        outcome = content.endswith(load_within_a_megabyte(tmp_path / "a.dump").tobytes())
    except ValueError as error:
        outcome = "a.dump: " in str(error)
    assert outcome


def test_a_pipe_is_refused_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        nativeops.load_dump(tmp_path / "pipe")


def test_a_refused_save_keeps_the_old_file(tmp_path):
    nativeops.save_dump(tmp_path / "a.dump", [1, 2])
    with pytest.raises(TypeError, match="complex"):
        nativeops.save_dump(tmp_path / "a.dump", [1j])
    with pytest.raises(FileNotFoundError, match=r"absent/a\.dump"):
        nativeops.save_dump(tmp_path / "absent/a.dump", [1])
    assert [nativeops.load_dump(path).tolist() for path in tmp_path.iterdir()] == [[1, 2]]


def test_replay_baum_welch_takes_a_folder_and_names_a_bad_file(tmp_path):
    for path in VECTORS.glob("dump/cyclic_*"):
        shutil.copyfile(path, tmp_path / path.name.removeprefix("cyclic_"))
    expected = nativeops.replay_baum_welch(VECTORS / "dump/cyclic_")
    np.testing.assert_equal(nativeops.replay_baum_welch(tmp_path), expected)
    nativeops.save_dump(tmp_path / "index.dump", np.ones(7))
    with pytest.raises(ValueError, match=r"index\.dump has shape \(7,\)"):
        nativeops.replay_baum_welch(tmp_path)
    (tmp_path / "edges.dump").unlink()
    with pytest.raises(FileNotFoundError, match=r"edges\.dump"):
        nativeops.replay_baum_welch(tmp_path)
