"""Threads, forked workers and CUDA streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader
from torch_helpers import needs_gpu
from torch_losses import (
    FSA,
    LENGTHS,
    TARGETS,
    leaf,
    value_and_gradient,
)

import nativeops.torch as nt


def all_gradients(_=None):
    """Large enough for the kernels to use their threads."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(100, 16, 256, generator=generator).requires_grad_()
    y = nt.lstm2(x, torch.randn(64, 256, generator=generator) / 8)[0]
    loss = nt.ctc_loss(y, [[1, 2, 3]] * 16, [100] * 16, [3] * 16, kind="logits")
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_forked_workers_and_threads():
    expected = all_gradients()
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
    forked = list(DataLoader(range(2), collate_fn=all_gradients, **options))
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(all_gradients, range(2)))
    torch.testing.assert_close(forked + threaded, [expected] * 4)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("path", ["per_frame", "persistent"])
def test_side_streams_and_graph_capture(device, path):
    lstm, x = nt.LSTM(4, 4, device=device), leaf(device)
    lengths, targets, target_lens = LENGTHS.cuda(), TARGETS.cuda(), torch.tensor([2, 1]).cuda()

    def step(x):
        y = lstm(x, lengths=lengths)[0]
        loss = nt.ctc_loss(y, targets, lengths, target_lens, kind="logits")
        return loss + nt.full_sum_loss(y, FSA, lengths, kind="logits").sum()

    nt.set_cuda_lstm_path(path)
    try:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            value_and_gradient(step, x)
        with torch.cuda.graph(graph, stream=stream):
            captured = value_and_gradient(step, x)
        x.detach().mul_(2)
        graph.replay()
        torch.testing.assert_close(captured, value_and_gradient(step, x.detach().requires_grad_()))
    finally:
        nt.set_cuda_lstm_path("default")
