"""Graphs as people have them: output labels, epsilons, k2's text and lexicons."""

import gzip
import io
import itertools
import math
import pickle
import random
import shutil
import subprocess

import numpy as np
import pytest

import nativeops

needs_openfst = pytest.mark.skipif(not shutil.which("fstcompile"), reason="needs OpenFst's tools")
LABELS = 3
ROUTES = "0 1 0 0 0.693147\n0 2 0 0 0.693147\n1 3 0 0\n2 3 0 0\n3 4 1 1\n4\n"
WORDS = "0 1 0 7\n1 2 0 8\n2 3 1 9\n3 4 2 0\n4 5 0 6\n5\n"


def loss(fsa, costs):
    return nativeops.full_sum(costs[:, None], fsa, kind="cost", gradient=False).loss[0]


def decode(fsa, costs):
    best = nativeops.viterbi(costs[:, None], fsa, kind="cost")
    return best.cost[0], fsa.outputs(best.edges[:, 0])


def random_transducer(pick):
    """Its edges and final weights. Epsilons lead up some order of the states, so have no cycle."""
    states = pick.sample(range(40), pick.randint(2, 6))
    edges = []
    for _ in range(3 * len(states)):
        i, j = pick.randrange(len(states)), pick.randrange(len(states))
        label = 0 if i < j and pick.random() < 0.7 else pick.randint(1, LABELS)
        output = pick.choice([0, pick.randint(1, 9)])
        edges.append((states[i], states[j], label, output, round(pick.uniform(-1, 3), 5)))
    return edges, {state: round(pick.random(), 5) for state in pick.sample(states, 2)}


def text_of(edges, finals):
    return "".join(" ".join(map(str, line)) + "\n" for line in [*edges, *finals.items()])


def every_path(edges, finals, costs, state, t=0):
    """Each path's cost and outputs."""
    if t == len(costs) and state in finals:
        yield finals[state], []
    for source, target, label, output, weight in edges:
        if source == state and (label == 0 or t < len(costs)):
            own = weight + (costs[t, label - 1] if label else 0)
            for cost, outputs in every_path(edges, finals, costs, target, t + (label != 0)):
                yield own + cost, [(t, output)] * (output != 0) + outputs


@pytest.mark.parametrize("seed", range(40))
def test_removing_epsilons_agrees_with_every_path(seed, rng):
    edges, finals = random_transducer(random.Random(seed))
    summed = nativeops.parse_fsa(text_of(edges, finals), epsilons="sum")
    best = nativeops.parse_fsa(text_of(edges, finals), epsilons="best")
    for frames in range(4):
        costs = rng.random((frames, LABELS))
        paths = list(every_path(edges, finals, costs, edges[0][0]))
        total = -np.logaddexp.reduce([-np.inf, *(-cost for cost, _ in paths)])
        assert loss(summed, costs) == pytest.approx(total, abs=1e-5)
        cost, outputs = decode(best, costs)
        assert cost == pytest.approx(min(paths, default=[np.inf])[0], abs=1e-5)
        assert outputs in ([said for own, said in paths if own < cost + 1e-5] or [[]])


@needs_openfst
@pytest.mark.parametrize("seed", range(12))
def test_removing_epsilons_agrees_with_openfst(seed, rng, tmp_path):
    text, costs = text_of(*random_transducer(random.Random(seed))), 3 * rng.random((12, LABELS))
    frames = [(t, t + 1, d + 1, d + 1, cost) for (t, d), cost in np.ndenumerate(costs)]
    (tmp_path / "graph").write_text(text)
    (tmp_path / "frames").write_text(text_of(frames, {len(costs): 0}))

    def composed(arcs, then):
        compiled = f"<(fstcompile --arc_type={arcs} {{}} | fstarcsort)".format
        command = f"fstcompose {compiled('frames')} {compiled('graph')} | fsttopsort | {then}"
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, capture_output=True, check=True
        )
        return [line.split() for line in done.stdout.decode().splitlines()]

    distances = composed("log64", "fstshortestdistance --reverse --delta=1e-12")
    total = float(distances[0][1]) if distances else np.inf
    assert loss(nativeops.parse_fsa(text, epsilons="sum"), costs) == pytest.approx(total, abs=1e-4)

    path = composed("standard", "fstshortestpath | fsttopsort | fstprint")
    arcs = [line for line in path if len(line) > 3]
    times = itertools.accumulate((arc[2] != "0" for arc in arcs), initial=0)
    cost, outputs = decode(nativeops.parse_fsa(text, epsilons="best"), costs)
    assert outputs == [
        (t, int(arc[3])) for t, arc in zip(times, arcs, strict=False) if arc[3] != "0"
    ]
    weights = [float(line[-1]) for line in path if len(line) in (2, 5)]
    assert cost == pytest.approx(sum(weights) if path else np.inf, abs=1e-4)


def test_routes_of_epsilons():
    costs = np.zeros((1, 1))
    assert loss(nativeops.parse_fsa(ROUTES, epsilons="sum"), costs) == pytest.approx(0, abs=1e-6)
    cost, outputs = decode(nativeops.parse_fsa(ROUTES, epsilons="best"), costs)
    assert (cost, outputs) == (pytest.approx(0.693147), [(0, 1)])


def test_a_sum_refuses_any_cycle_of_epsilons():
    for text, state in (("0 5 0 0\n5 6 0 0\n6 5 0 0\n6 7 1 1\n7\n", "[56]"), ("0\t0\n8 8 0 0", 8)):
        with pytest.raises(ValueError, match=f"state {state} lies on a cycle"):
            nativeops.parse_fsa(text, epsilons="sum")


@pytest.mark.parametrize(
    "cycle",
    ["0 0 0 7", "0 0 0 7 2", "0 2 0 7 0.3\n2 3 0 0 -0.1\n3 0 0 0 -0.2", "0 2 0 7 -4\n2 0 0 0 4"],
)
def test_the_best_path_does_not_go_round_a_cycle_of_epsilons(cycle):
    fsa = nativeops.parse_fsa(f"{cycle}\n0 1 1 3 0.5\n1\n", epsilons="best")
    assert decode(fsa, np.zeros((1, 1))) == (0.5, [(0, 3)])


def lowest_costs(edges, states):
    """Floyd and Warshall's, over the epsilons."""
    costs = np.where(np.eye(states), 0, np.inf)
    for source, target, label, _, weight in edges:
        costs[source, target] = min(costs[source, target], np.inf if label else weight)
    for state in range(states):
        costs = np.minimum(costs, costs[:, state, None] + costs[state])
    return costs


@pytest.mark.parametrize("seed", range(60))
def test_the_best_path_through_random_cycles_of_epsilons(seed):
    pick = random.Random(seed)
    states = pick.randint(2, 30)
    # Each edge's output label is its number, so the outputs spell the path.
    edges = [
        (pick.randrange(states), pick.randrange(states), label, e, pick.randint(-3, 40) / 8)
        for e, label in enumerate(pick.choices([0, 0, 0, 0, 1], k=pick.randint(2, 5) * states), 1)
    ]
    text, closure = text_of(edges, {0: 0}), lowest_costs(edges, states)
    if closure.diagonal().min() < 0:
        with pytest.raises(ValueError, match="cycle of epsilons whose costs add up to less than 0"):
            nativeops.parse_fsa(text, epsilons="best")
        return
    fsa, best = nativeops.parse_fsa(text, epsilons="best"), closure[edges[0][0]]
    for frames in range(1, 4):
        steps = [best[s] + weight + closure[t] for s, t, label, _, weight in edges if label]
        best = np.min([np.full(states, np.inf), *steps], axis=0)
        cost, outputs = decode(fsa, np.zeros((frames, 1)))
        assert cost == best[0]
        if cost < np.inf:
            sources, targets, _, _, weights = zip(*(edges[e - 1] for _, e in outputs), strict=True)
            assert (sum(weights), (*sources, 0)) == (cost, (edges[0][0], *targets))


@pytest.mark.parametrize("epsilons", ["sum", "best"])
@pytest.mark.parametrize("shape", ["chain", "ladder", "exit", "loops"])
def test_long_routes_of_epsilons(shape, epsilons):
    """A removal that is quadratic in these would take hours."""
    n = 200_000
    lines = [f"0 {i} 1 0\n{i} {i + 1} 0 0 0.125" for i in range(1, n + 1)]
    if shape == "ladder":
        lines += [f"{i} {i + 2} 0 0 50" for i in range(1, n)]
    if shape == "loops" and epsilons == "best":
        lines += [f"{i} {i} 0 0 0.1" for i in range(1, n)]
    lines += [f"{n + 1}", *[f"{n + 1} 0 2 0"] * (shape == "exit")]
    fsa = nativeops.parse_fsa("\n".join(lines), epsilons=epsilons)
    assert fsa.num_edges == (2 * n if shape == "exit" else n)
    np.testing.assert_allclose(fsa.final_weights, 0.125 * (n + 1 - fsa.final_states), 1e-6)


def test_a_removal_above_the_edge_limit_is_refused():
    hub = [
        f"0 {s} 1 0\n{s} 1 0 0\n1 {-s % 99999} 0 0\n{-s % 99999} 0 2 0\n" for s in range(2, 40000)
    ]
    with pytest.raises(ValueError, match="edges or more, above the limit"):
        nativeops.parse_fsa("".join(hub) + "0\n", epsilons="best")


def test_joining_and_pickling_keep_output_labels():
    words = nativeops.parse_fsa(WORDS, epsilons="best")
    plain = nativeops.hmm_fsa([[0, 1]], None)
    labelled = nativeops.Fsa(plain.edges, plain.weights, [[0], [2]], output_labels=[4, 0, 5, 0])
    inner = nativeops.batch_fsas([words, labelled])
    whole = pickle.loads(pickle.dumps(nativeops.batch_fsas([plain, inner, words])))
    edges = nativeops.viterbi(np.zeros((3, 4, 2)), whole, [2] * 4, kind="cost").edges
    said = [(0, 7), (0, 8), (0, 9), (2, 6)]
    assert [whole.outputs(column) for column in edges.T] == [[], said, [(0, 4), (1, 5)], said]
    arrays = (words.edges, words.weights + 1, words.start_end_states, words.final_states)
    reweighted = nativeops.Fsa(*arrays, output_labels=words.output_labels)
    assert decode(reweighted, np.zeros((2, 2))) == (2, said)


def test_outputs_after_a_sum_say_why_there_are_none():
    summed = nativeops.parse_fsa(WORDS, epsilons="sum")
    for fsa in (summed, pickle.loads(pickle.dumps(summed)), nativeops.batch_fsas([summed] * 2)):
        with pytest.raises(ValueError, match=r'epsilons="sum".*epsilons="best"'):
            fsa.outputs([0])


def test_outputs_refuse_what_is_no_path():
    fsa = nativeops.parse_fsa(WORDS, epsilons="best")
    for edges, message in (
        ([2], "indices"),
        ([-1, 0], "indices"),
        ([1, 0], r"edges\[1\] does not"),
    ):
        with pytest.raises(ValueError, match=message):
            fsa.outputs(edges)
    with pytest.raises(ValueError, match="1 dimension"):
        fsa.outputs([[0], [1]])
    assert fsa.outputs([-1, -1]) == []
    for labels, message in (([1], r"shape \(1,\)"), ([[2], [1]], "names the edge 2")):
        with pytest.raises(ValueError, match=message):
            nativeops.Fsa(fsa.edges, fsa.weights, [[0], [4]], output_labels=labels)


def test_k2_text():
    costs = np.zeros((1, 2))
    acceptor = nativeops.parse_fsa("0 1 0\n0 1 1 -inf\n1 2 -1 0.5\n2\n", format="k2")
    assert acceptor.edges[2].tolist() == [0, 1]
    assert decode(acceptor, costs) == (-0.5, [])
    endings = "0 1 1 7 -0.25\n1 2 -1 -1 -2\n1 2 -1 8 -1\n2\n"
    with pytest.raises(ValueError, match=r'line 3: the state 1 .*epsilons="sum"'):
        nativeops.parse_fsa(endings, format="k2")
    best = nativeops.parse_fsa(endings, format="k2", epsilons="best")
    assert decode(best, costs) == (1.25, [(0, 7), (1, 8)])
    summed = nativeops.parse_fsa(endings, format="k2", epsilons="sum")
    assert loss(summed, costs) == pytest.approx(0.25 - math.log(math.exp(-2) + math.exp(-1)))
    for text, message in (("0 1 1 1\n1\n", "label -1 makes one"), ("0 1 1\n1 0.5\n", "2 fields")):
        with pytest.raises(ValueError, match=message):
            nativeops.parse_fsa(text, format="k2")


def test_k2_text_that_is_cut_short_is_refused():
    text = "0 0 0 0\n0 1 1 0\n0 12 -1 0\n1 0 0 0\n12"
    assert nativeops.parse_fsa(text, format="k2").num_edges == 3
    for end in range(len(text)):
        with pytest.raises(ValueError, match=r"line \d"):
            nativeops.parse_fsa(text[:end], format="k2")
    with pytest.raises(ValueError, match=r"line 4: .*final state.*cut short"):
        nativeops.parse_fsa(text[:-2], format="k2")
    for more in ("\n12", "\n1 1 0 0"):
        with pytest.raises(ValueError, match=r"line 6: .*must be the last"):
            nativeops.parse_fsa(text + more, format="k2")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_than_utf_8_are_named(encoding):
    assert nativeops.parse_fsa("0 1 1 1\n1\n".encode("utf-8-sig")).num_edges == 1
    with pytest.raises(ValueError, match=r"line 1: .*encoding.*must be UTF-8"):
        nativeops.parse_fsa("0 1 1 1\n1\n".encode(encoding))


def test_sources(tmp_path):
    path = tmp_path / "graph.gz"
    path.write_bytes(gzip.compress(WORDS.encode()))
    with gzip.open(path) as binary:
        read = [nativeops.read_fsa(file, epsilons="best") for file in (binary, io.StringIO(WORDS))]
    for fsa in (*read, nativeops.parse_fsa(WORDS.encode(), epsilons="best")):
        assert fsa.edges.T.tolist() == [[0, 3, 0, 0], [3, 4, 1, 0]]
    with gzip.open(path, "rt") as text, pytest.raises(ValueError, match=r"graph\.gz: .*line 1"):
        nativeops.read_fsa(text)
    with pytest.raises(FileNotFoundError, match="parse_fsa"):
        nativeops.read_fsa(WORDS)
    with pytest.raises(ValueError, match="use read_fsa"):
        nativeops.parse_fsa(str(path))
    with path.open(encoding="utf-8") as text, pytest.raises(ValueError, match="open it with 'rb'"):
        nativeops.read_fsa(text)
    with pytest.raises(TypeError, match="text must be"):
        nativeops.parse_fsa(path)
    with pytest.raises(ValueError, match="format must be one of 'openfst', 'k2'"):
        nativeops.parse_fsa(WORDS, format="kaldi")


LEXICON = {"a": [[1], [2, 1]], "b": [[2, 2]], "c": [[0], [1], [1]]}


@pytest.mark.parametrize("silence", [None, 0])
def test_a_lexicon_has_the_paths_of_every_reading(silence, rng):
    transcripts = [[], ["a"], ["b", "b"], ["a", "c", "b"], ["c", "a"]]
    costs = {"loop": 0.3, "forward": 0.8}
    fsa = nativeops.lexicon_fsa(transcripts, LEXICON, silence=silence, silence_cost=0.7, **costs)
    pauses = [([], 0)] + [([silence], 0.7)] * (silence is not None)
    for frames in (0, 1, 4, 9):
        scores = rng.random((frames, len(transcripts), LABELS))
        expected = []
        for b, words in enumerate(transcripts):
            slots = [pauses]
            for word in words:
                slots += [[(labels, 0) for labels in set(map(tuple, LEXICON[word]))], pauses]
            total = -np.inf
            for reading in itertools.product(*slots):
                hmm = nativeops.hmm_fsa([[k for each, _ in reading for k in each]], None, **costs)
                total = np.logaddexp(total, -loss(hmm, scores[:, b]) - sum(c for _, c in reading))
            expected.append(-total)
        actual = nativeops.full_sum(scores, fsa, kind="cost").loss
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert frames > 0 or actual[0] == 0
        arrays = (fsa.edges, fsa.weights, fsa.start_end_states)
        losses = nativeops.fast_baum_welch(scores, *arrays, None).obs_scores
        assert np.allclose(losses, np.nan_to_num(expected, posinf=0), atol=1e-5)


def test_a_pronunciation_that_is_listed_twice_counts_once():
    fsa = nativeops.lexicon_fsa([["a"]], {"a": [[1, 2], [1, 2]]})
    assert loss(fsa, np.zeros((2, 3))) == 0


def test_a_lexicons_outputs_are_the_words_positions():
    fsa = nativeops.lexicon_fsa([["b", "a", "a"]], LEXICON, silence=0, forward=0.1)
    costs = 9 * (1 - np.eye(LABELS)[[0, 2, 2, 0, 0, 2, 1, 1]])
    assert decode(fsa, costs)[1] == [(1, 1), (5, 2), (7, 3)]


@pytest.mark.parametrize(
    ("transcripts", "lexicon", "options", "message"),
    [
        ([["a"], ["a", "d"]], LEXICON, {}, r"transcripts\[1\] has the word 'd'"),
        (["a b"], LEXICON, {}, r"transcripts\[0\] must be a list of words"),
        ([["a"]], "lexicon.txt", {}, "lexicon must be a dict"),
        *(
            ([["a"]], {"a": entry}, {}, r"lexicon\['a'\] is .* a list of pronunciations")
            for entry in ([], [[]], [1, 2], [[-1]], [[1.5]], [["AH"]], [[2**31]])
        ),
        ([["a"]], LEXICON, {"silence": -1}, "silence is -1"),
        ([["a"]], LEXICON, {"silence": 0, "silence_cost": math.nan}, "silence_cost is nan"),
        ([["a"]], LEXICON, {"loop": -math.inf}, "loop is -inf"),
    ],
)
def test_bad_arguments_of_lexicon_fsa(transcripts, lexicon, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nativeops.lexicon_fsa(transcripts, lexicon, **options)
