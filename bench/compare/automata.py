"""The automaton workloads: CTC against PyTorch and optax, edge lists against RETURNN."""

import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import nativeops
import nativeops.torch

from .measure import OURS, Contender, Pairing, Results, Workload, copy_seconds, sgemm_flops

# The peers add float32 logarithms, which costs their gradients up to five digits.
TOLERANCES = {"loss": 1e-4, "gradient": 5e-2}


class MissingDataError(Exception):
    """A workload needs files that are not there."""


def data_file(name: str) -> Path:
    """A file of the test data."""
    path = Path(os.environ.get("NATIVEOPS_TEST_DATA", "")) / name
    if not path.is_file():
        raise MissingDataError(f"NATIVEOPS_TEST_DATA names no folder with {name}")
    return path


def _named(returned: tuple[Tensor, Tensor]) -> Results:
    return {"loss": returned[0].detach(), "gradient": returned[1]}


def gradient_error(results: Results, reference: Results) -> float | None:
    """The largest absolute error, over the leading sequences that the reference covers."""
    if "gradient" not in results:
        return None
    expected = reference["gradient"]
    return float((results["gradient"][:, : expected.shape[1]] - expected).abs().max())


def _floor_seconds(scores: Tensor, edges: int) -> float:
    """A multiply-add per edge and frame in each of two sweeps, or a copy of the scores if longer.

    `edges` counts those of all sequences.
    """
    return max(4 * edges * len(scores) / sgemm_flops(), copy_seconds(scores))


def ctc_floor_seconds(logits: Tensor, targets: Tensor) -> float:
    """The least time for the loss and gradient, by the edges of the targets' automata."""
    return _floor_seconds(logits, len(nativeops.ctc_fsa(targets.numpy(), None).weights))


def _optax(logits: Tensor, targets: Tensor) -> Contender:
    import jax
    import optax

    def total(scores: Any, labels: Any) -> Any:
        no_padding = (jax.numpy.zeros(scores.shape[:2]), jax.numpy.zeros(labels.shape))
        return optax.ctc_loss(scores, no_padding[0], labels, no_padding[1]).sum()

    def results(returned: Any) -> Results:
        loss, gradient = (torch.from_numpy(np.array(each)) for each in returned)
        return _named((loss, gradient.transpose(0, 1)))

    cpu = jax.devices("cpu")[0]
    inputs = jax.device_put((logits.detach().transpose(0, 1).numpy(), targets.int().numpy()), cpu)
    compiled = jax.jit(jax.value_and_grad(total)).lower(*inputs).compile()
    return Contender(lambda: [each.block_until_ready() for each in compiled(*inputs)], results)


def ctc(frames: int, sequences: int, labels: int, length: int, *, optax: bool = True) -> Workload:
    """The summed loss and its gradient, from standard normal logits."""
    logits = torch.randn(frames, sequences, labels, requires_grad=True)
    targets = torch.randint(1, labels, (sequences, length))
    rest = (targets, torch.full((sequences,), frames), torch.full((sequences,), length))

    def ours() -> tuple[Tensor, Tensor]:
        loss = nativeops.torch.ctc_loss(logits, *rest, reduction="sum", kind="logits")
        return loss, torch.autograd.grad(loss, logits)[0]

    def pytorch(scores: Tensor = logits) -> tuple[Tensor, Tensor]:
        loss = torch.nn.functional.ctc_loss(scores.log_softmax(-1), *rest, reduction="sum")
        return loss, torch.autograd.grad(loss, scores)[0]

    contenders = {OURS: Contender(ours, _named), "PyTorch": Contender(pytorch, _named)}
    pairings = [Pairing(("PyTorch",))]
    if optax:
        contenders["optax"] = _optax(logits, targets)
        pairings.append(Pairing(("optax",)))
    return Workload(
        f"T={frames} B={sequences} D={labels} L={length}",
        contenders,
        tuple(pairings),
        TOLERANCES,
        lambda: _named(pytorch(logits.detach().double().requires_grad_())),
        gradient_error,
        lambda: ctc_floor_seconds(logits, targets),
        separate_pools=optax,
    )


def ctc_of_changing_sizes(frames: range, sequences: int, labels: int, lengths: range) -> Workload:
    """`ctc` with a new T and L on each call."""
    sizes = itertools.product(frames, lengths)
    each = [ctc(t, sequences, labels, length, optax=False) for t, length in sizes]

    def in_turn(name: str) -> Contender:
        runs = itertools.cycle([workload.contenders[name].run for workload in each])
        return Contender(lambda: next(runs)(), _named)

    shape = f"T={frames[0]}..{frames[-1]} B={sequences} D={labels} L={lengths[0]}..{lengths[-1]}"
    contenders = {name: in_turn(name) for name in each[0].contenders}
    return replace(each[0], shape=shape, contenders=contenders, floor_seconds=lambda: None)


def ctc_bfloat16(frames: int, sequences: int, labels: int, length: int) -> Workload:
    """`ctc` from bfloat16 logits, beside the same values in float32."""
    narrow = torch.randn(frames, sequences, labels).bfloat16()
    targets = torch.randint(1, labels, (sequences, length))
    rest = (targets, torch.full((sequences,), frames), torch.full((sequences,), length))

    def ours(logits: Tensor) -> Contender:
        def run() -> tuple[Tensor, Tensor]:
            loss = nativeops.torch.ctc_loss(logits, *rest, reduction="sum", kind="logits")
            return loss, torch.autograd.grad(loss, logits)[0]

        logits.requires_grad_()
        return Contender(run, lambda returned: _named((returned[0], returned[1].float())))

    def reference() -> Results:
        exact = narrow.detach().double().requires_grad_()
        loss = torch.nn.functional.ctc_loss(exact.log_softmax(-1), *rest, reduction="sum")
        return _named((loss, torch.autograd.grad(loss, exact)[0]))

    return Workload(
        f"T={frames} B={sequences} D={labels} L={length}",
        {"float32": ours(narrow.float()), OURS: ours(narrow)},
        (Pairing(("float32",)),),
        TOLERANCES,
        reference,
        gradient_error,
        lambda: ctc_floor_seconds(narrow, targets),
    )


def _log_sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    top = values.new_full((size,), -1e300).scatter_reduce(0, index, values, "amax")
    return top + values.new_zeros(size).index_add(0, index, (values - top[index]).exp()).log()


def _float64_posteriors(costs: Tensor, fsa: nativeops.Fsa) -> Results:
    """Plain forward-backward in logarithms, for automata with one end state and no padding."""
    source, sink, label, sequence = torch.tensor(fsa.edges).long()
    start, end = torch.tensor(fsa.start_end_states).long()
    weights = torch.tensor(fsa.weights).double()
    scores = -costs.double().flatten(1)
    column = sequence * costs.shape[2] + label
    states = int(max(source.max(), sink.max())) + 1
    nowhere = weights.new_full((states,), -torch.inf)

    alphas = [nowhere.index_fill(0, start, 0)]
    for frame in scores:
        alphas.append(_log_sum_by(sink, alphas[-1][source] + frame[column] - weights, states))
    total = alphas[-1][end][sequence]
    beta = nowhere.index_fill(0, end, 0)
    posteriors = torch.zeros_like(scores)
    for t in reversed(range(len(scores))):
        onward = beta[sink] + scores[t][column] - weights
        posteriors[t].index_add_(0, column, (alphas[t][source] + onward - total).exp())
        beta = _log_sum_by(source, onward, states)
    return {"gradient": posteriors.view(costs.shape)}


def _baum_welch_results(returned: Any) -> Results:
    fwdbwd, obs_scores = (torch.as_tensor(each) for each in returned)
    return _named((obs_scores[0], (-fwdbwd).exp()))


def _returnn(costs: Tensor, fsa: nativeops.Fsa) -> Callable[[], Any]:
    from returnn.torch.util.native_op import fast_baum_welch

    arrays = {
        name: torch.tensor(getattr(fsa, name)) for name in ("edges", "weights", "start_end_states")
    }
    mask = torch.ones(costs.shape[:2], dtype=torch.bool)
    # Its first call compiles the op.
    fast_baum_welch(am_scores=costs[:1], seq_mask=mask[:1], **arrays)
    return lambda: fast_baum_welch(am_scores=costs, seq_mask=mask, **arrays)


def _random_costs(*shape: int) -> Tensor:
    return -torch.randn(shape).log_softmax(-1)


def _baum_welch(costs: Tensor, fsa: nativeops.Fsa) -> Workload:
    frames, sequences, labels = costs.shape
    mask = np.ones((frames, sequences), np.float32)
    arguments = (costs.numpy(), fsa.edges, fsa.weights, fsa.start_end_states, mask)
    return Workload(
        f"T={frames} B={sequences} D={labels} E={len(fsa.weights)}",
        {
            OURS: Contender(lambda: nativeops.fast_baum_welch(*arguments), _baum_welch_results),
            "RETURNN": Contender(_returnn(costs, fsa), _baum_welch_results),
        },
        (Pairing(("RETURNN",)),),
        TOLERANCES,
        lambda: _float64_posteriors(costs, fsa),
        gradient_error,
        lambda: _floor_seconds(costs, len(fsa.weights)),
    )


def edge_list(frames: int, sequences: int, labels: int, length: int) -> Workload:
    """fast_baum_welch on CTC automata given as edge lists, their preparation included."""
    targets = torch.randint(1, labels, (sequences, length)).numpy()
    fsa = nativeops.ctc_fsa(targets, [length] * sequences)
    return _baum_welch(_random_costs(frames, sequences, labels), fsa)


def staircase(length: int, sequences: int) -> Workload:
    """fast_baum_welch on staircases with loops and no skip limit, where T = L = D."""
    fsa = nativeops.staircase_fsa([length] * sequences, with_loop=True)
    return _baum_welch(_random_costs(length, sequences, length), fsa)


def _with_one_end_state(fsa: nativeops.Fsa) -> nativeops.Fsa:
    """An equivalent automaton: each edge into a final state gets a twin into a new end state."""
    assert fsa.final_states is not None
    assert fsa.final_weights is not None
    end = int(fsa.edges[:2].max()) + 1
    final_costs = np.full(end, np.inf, np.float32)
    final_costs[fsa.final_states] = fsa.final_weights
    last_costs = fsa.weights + final_costs[fsa.edges[1]]
    twins = fsa.edges[:, np.isfinite(last_costs)]
    twins[1] = end
    return nativeops.Fsa(
        np.hstack([fsa.edges, twins]),
        np.hstack([fsa.weights, last_costs[np.isfinite(last_costs)]]),
        [[fsa.start_end_states[0, 0]], [end]],
    )


def wsj(frames: int, sequences: int) -> Workload:
    """full_sum with its gradient on a shared LF-MMI denominator graph.

    RETURNN would take half an hour, so it gets the first 50 frames of four sequences, and its time
    is scaled by edges and frames. The results are compared on that part.
    """
    graph = nativeops.read_fsa(data_file("wsj/denominator.txt"))
    costs = _random_costs(frames, sequences, int(graph.edges[2].max()) + 1)
    part = costs[:50, :4].contiguous()
    single = _with_one_end_state(graph)
    copies = nativeops.batch_fsas([single] * part.shape[1])

    def ours(scores: Tensor = costs) -> tuple[Tensor, Tensor]:
        fsa = nativeops.Fsa(
            graph.edges,
            graph.weights,
            graph.start_end_states,
            graph.final_states,
            graph.final_weights,
        )
        result = nativeops.full_sum(scores.numpy(), fsa, kind="cost")
        return torch.as_tensor(result.loss), torch.as_tensor(result.d_scores)

    def on_part(results: Results) -> Results:
        return {f"{key} of the part": value for key, value in results.items()}

    edge_frames = len(graph.weights) * frames * sequences
    return Workload(
        f"T={frames} B={sequences} D={costs.shape[2]} E={len(graph.weights)} shared",
        {
            OURS: Contender(ours, lambda whole: {**_named(whole), **on_part(_named(ours(part)))}),
            "RETURNN": Contender(
                _returnn(part, copies),
                lambda returned: on_part(_baum_welch_results(returned)),
                scale=edge_frames / (len(copies.weights) * len(part)),
            ),
        },
        (Pairing(("RETURNN",)),),
        {**TOLERANCES, **{f"{key} of the part": value for key, value in TOLERANCES.items()}},
        lambda: _float64_posteriors(costs[:, :1], single),
        gradient_error,
        lambda: _floor_seconds(costs, len(graph.weights) * sequences),
    )
