"""The Fsa object and its builders."""

import copy
import gc
import pickle
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import nativeops
from nativeops._graphs import fsa as _fsa
from support import normal

TEXT = "0 1 1 1 0.5\n1 1 2 2\n1 2 3 3 Infinity\n1 0.25\n2\n"


@pytest.fixture
def fsa(tmp_path):
    (tmp_path / "graph.txt").write_text(TEXT)
    return nativeops.read_fsa(tmp_path / "graph.txt")


def fields(fsa):
    return {name: None if a is None else a.tolist() for name, a in fsa._arrays().items()}


def test_read_fsa(fsa):
    assert fsa.edges.tolist() == [[0, 1, 1], [1, 1, 2], [0, 1, 2], [0, 0, 0]]
    assert fsa.weights.tolist() == [0.5, 0, np.inf]
    assert (fsa.final_states.tolist(), fsa.final_weights.tolist()) == ([1, 2], [0.25, 0])
    assert repr(fsa) == "<Fsa sequences=1 edges=3 labels=0..2 final_states=2>"


def test_read_fsa_options_and_errors(tmp_path):
    path = tmp_path / "graph.txt"
    path.write_text("3 4 0 1.5\n4\n")
    assert nativeops.read_fsa(str(path), acceptor=True, label_offset=0).weights.tolist() == [1.5]
    with pytest.raises(ValueError, match=r"graph\.txt: .*line 1.*epsilon"):
        nativeops.read_fsa(path, acceptor=True)
    with pytest.raises(FileNotFoundError, match=r"absent\.txt"):
        nativeops.read_fsa(tmp_path / "absent.txt")


def test_read_fsa_as_windows_saves_it(fsa, tmp_path):
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert fields(nativeops.read_fsa(tmp_path / "windows.txt")) == fields(fsa)


def test_hmm_fsa():
    fsa = nativeops.hmm_fsa([[4, 5, 9]], [2], loop=1, forward=2, skip=3)
    assert fsa.edges[:3].T.tolist() == [[0, 1, 4], [1, 1, 4], [1, 2, 5], [2, 2, 5], [0, 2, 5]]
    assert fsa.weights.tolist() == [2, 1, 2, 1, 3]
    assert nativeops.hmm_fsa([[4, 5]], None).num_edges == 4


def test_rows_of_unequal_length_are_padded():
    padded = nativeops.ctc_fsa(np.array([[1, 2], [3, 99]]), [2, 1])
    assert fields(nativeops.ctc_fsa([[1, 2], [3]], None)) == fields(padded)


def test_a_batch_gives_each_automatons_loss(fsa, rng):
    parts = [fsa, nativeops.ctc_fsa([[1, 2]], None), nativeops.hmm_fsa([[2]], None, loop=0.5)]
    scores = normal(rng, 5, 1, 3)
    joined = nativeops.full_sum(scores.repeat(3, 1), nativeops.batch_fsas(iter(parts)), kind="cost")
    alone = [nativeops.full_sum(scores, part, kind="cost").loss[0] for part in parts]
    np.testing.assert_array_equal(joined.loss, alone)
    assert nativeops.batch_fsas([]).num_sequences == 0


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickle_holds_the_edge_arrays_only(fsa, protocol, rng):
    before, scores = pickle.dumps(fsa, protocol), normal(rng, 4, 2, 3)
    loss = nativeops.full_sum(scores, fsa, kind="cost").loss
    assert pickle.dumps(fsa, protocol) == before
    for twin in (pickle.loads(before), copy.deepcopy(fsa)):
        assert fields(twin) == fields(fsa)
        np.testing.assert_array_equal(nativeops.full_sum(scores, twin, kind="cost").loss, loss)


def test_it_cannot_go_stale(fsa):
    weights = np.float32([1, 2, 3])
    own = nativeops.Fsa(fsa.edges, weights, [[0], [2]])
    weights[:] = 0
    assert own.weights.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="read-only"):
        own.weights[0] = 0
    with pytest.raises(AttributeError, match="immutable"):
        own.weights = weights


def test_it_is_prepared_once_and_freed(monkeypatch, rng):
    gc.collect()
    before, calls, real = len(_fsa.by_token), [], _fsa.prepare
    monkeypatch.setattr(_fsa, "prepare", lambda a: calls.append(1) or real(a))
    fsa = nativeops.staircase_fsa([3])
    for operation in (nativeops.full_sum, nativeops.viterbi, nativeops.full_sum):
        operation(normal(rng, 3, 1, 3), fsa, kind="cost")
    assert len(calls) == 1
    del fsa
    assert len(_fsa.by_token) == before


def test_it_takes_pytorch_tensors(fsa):
    weights = torch.tensor([1.0, 2, 3], requires_grad=True)
    with torch.no_grad():
        made = nativeops.Fsa(torch.tensor(fsa.edges).long(), weights, torch.tensor([[0], [2]]))
    assert (made.edges.tolist(), made.weights.tolist()) == (fsa.edges.tolist(), [1, 2, 3])


def test_to_dot(fsa):
    lines = [line.strip() for line in fsa.to_dot({0: 'say "a"'}).splitlines()]
    assert lines[0] == "digraph fsa {"
    assert lines[5:-2] == [
        's0_0 [label="0", style=bold];',
        's0_1 [label="1/0.25", shape=doublecircle];',
        's0_2 [label="2", shape=doublecircle];',
        r's0_0 -> s0_1 [label="say \"a\"/0.5"];',
        's0_1 -> s0_1 [label="1"];',
        's0_1 -> s0_2 [label="2/inf", style=dashed];',
    ]
    assert nativeops.ctc_fsa([[1], []], None).to_dot(np.array(["-", "a"])).count("subgraph") == 2


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", ["&lt;unk&gt;", "<unk>", "&", "&#65;", r"\N", "a\\", 'ß"字'])
def test_graphviz_draws_a_name_as_it_is_given(name):
    text = nativeops.Fsa([[0], [1], [0], [0]], [0], [[0], [1]]).to_dot([name])
    svg = subprocess.run(["dot", "-Tsvg"], input=text.encode(), capture_output=True, check=True)
    assert name in [each.text for each in ElementTree.fromstring(svg.stdout).iterfind(".//{*}text")]


def test_a_name_that_graphviz_cannot_hold(fsa):
    with pytest.raises(ValueError, match=r"names holds 'a\\x00'.*NUL"):
        fsa.to_dot({0: "a\0"})
