"""A CUDA graph never uses another batch's automata or lengths."""

import gc

import pytest
import torch
from torch_helpers import needs_gpu

import nativeops
import nativeops.torch as nt

on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


@pytest.mark.skipif(
    not hasattr(torch.Tag, "cudagraph_unsafe"), reason="this PyTorch has no such tag"
)
def test_the_compiler_is_told_which_operators_read_the_host():
    names = ["ctc_loss", "full_sum", "viterbi", "fast_baum_welch", "lstm"]
    names += ["transducer_loss", "transducer_align", "joint_transducer_loss"]
    names += [f"{name}_backward" for name in ("ctc_loss", "full_sum", "lstm")]
    for name in names:
        tags = getattr(torch.ops.nativeops, name).default.tags
        assert (torch.Tag.cudagraph_unsafe in tags) != name.startswith("lstm")


@on_gpu
def test_reduce_overhead_sees_each_batch(device):
    torch.manual_seed(0)
    lstm = nt.LSTM(4, 3, bidirectional=True, device=device)

    def step(x, fsa, targets, lengths, counts):
        y = 3 * lstm(x, lengths=lengths)[0]
        ctc = nt.ctc_loss(y, targets, lengths, counts, kind="logits")
        return ctc + nt.full_sum_loss(y, fsa, lengths, kind="logits").sum()

    compiled = torch.compile(step, mode="reduce-overhead")
    for _ in range(5):  # a warm-up, the capture, and replays
        x = torch.randn(9, 2, 4, device=device, requires_grad=True)
        targets, lengths = torch.randint(1, 6, (2, 2)), torch.randint(5, 10, (2,))
        counts = torch.randint(1, 3, (2,))
        batch = (x, nativeops.hmm_fsa(targets, counts), targets, lengths, counts)
        results = []
        for function in (compiled, step):
            loss = function(*batch)
            results.append([each.clone() for each in (loss, *torch.autograd.grad(loss, x))])
        torch.testing.assert_close(*results)
    torch.compiler.reset()


@on_gpu
def test_a_capture_by_hand_refuses_what_a_replay_would_not_see(device):
    x, lstm = torch.randn(5, 2, 4, device=device), nt.LSTM(4, 3, device=device)
    fsa, counts = nativeops.hmm_fsa([[1], [2]], None), torch.ones(2, device=device).int()
    calls = {
        "lengths": lambda: lstm(x, lengths=[5, 3]),
        "targets": lambda: nt.ctc_loss(x, [[1], [2]], 5 * counts, counts),
        "padded": lambda: nt.ctc_loss(x, counts, 5 * counts, counts),
        "automata": lambda: nt.viterbi(x, fsa, kind="cost"),
    }
    for name, call in calls.items():
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=name):
            call()


@on_gpu
def test_a_captured_fsa_outlives_its_object(device):
    x, graph = torch.randn(5, 2, 4, device=device), torch.cuda.CUDAGraph()
    fsa = nativeops.hmm_fsa([[1, 2], [3, 0]], None)
    expected = nt.full_sum_loss(x, fsa, kind="cost")
    with torch.cuda.graph(graph):
        loss = nt.full_sum_loss(x, fsa, kind="cost")
    del fsa
    gc.collect()
    torch.cuda.synchronize()
    others = [nativeops.hmm_fsa([[0, 3], [2, 1]], None) for _ in range(8)]
    for other in others:  # their buffers would take the freed one's place
        nt.viterbi(x, other, kind="cost")
    graph.replay()
    torch.testing.assert_close(loss, expected)
