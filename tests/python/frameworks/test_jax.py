"""nativeops.jax beside optax, and under JAX's transformations."""

import importlib
import pickle
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from framework_helpers import close, initial_weights, recognised, utterances
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import nativeops
import nativeops.jax as ops
from support import ROOT, ctc_inputs, lstm_inputs, normal


def paddings(lengths, width):
    return (jnp.arange(width) >= lengths[:, None]).astype(jnp.float32)


@pytest.mark.parametrize("has_holes", [False, True])
@pytest.mark.parametrize("blank", [0, 5])
def test_ctc_loss_is_optaxs(rng, has_holes, blank):
    logits, labels = normal(rng, 4, 12, 6, scale=3), rng.integers(1, 5, (4, 3))
    frames, d_loss = paddings(np.array([12, 9, 7, 6]), 12), normal(rng, 4)
    rest = rng.permuted(frames, axis=1) if has_holes else frames, labels, paddings(jnp.arange(4), 3)

    def weighted(logits, function, *rest):
        return function(logits, *rest, blank_id=blank) @ d_loss

    step = jax.value_and_grad(weighted)
    expected = jax.jit(step, static_argnums=1)(logits, optax.ctc_loss, *rest)
    for each in (step, jax.jit(step, static_argnums=1)):
        for found, truth in zip(each(logits, ops.ctc_loss, *rest), expected, strict=True):
            close(found, truth)


def logits_of(weights, x, lengths):
    y, _, _ = ops.lstm2(x.swapaxes(0, 1), weights["w"], w_in=weights["w_in"], lengths=lengths)
    return (y @ weights["w_out"]).swapaxes(0, 1)


def losses(weights, x, lengths, targets, target_lens):
    logits = logits_of(weights, x, lengths)
    frames, labels = paddings(lengths, x.shape[1]), paddings(target_lens, targets.shape[1])
    return ops.ctc_loss(logits, frames, targets, labels)


def total(weights, *batch):
    return losses(weights, *batch).sum()


def assert_same(found, expected):
    jax.tree.map(lambda a, b: close(a, b, 1e-4), found, expected)


def test_a_recogniser_learns(rng):
    weights, adam = initial_weights(rng), optax.adam(0.03)

    @jax.jit
    def step(weights, state, *batch):
        updates, state = adam.update(jax.grad(total)(weights, *batch), state)
        return optax.apply_updates(weights, updates), state

    state = adam.init(weights)
    for _ in range(150):
        weights, state = step(weights, state, *utterances(rng, 16))
    x, *rest = utterances(rng, 100)
    assert recognised(logits_of(weights, x, rest[0]), *rest) >= 0.95


def test_vmap_and_checkpoint(rng):
    weights, batch = initial_weights(rng), utterances(rng, 4)
    expected = jax.jit(jax.grad(total))(weights, *batch)
    singles = [each[:, None] for each in batch]
    each = jax.jit(jax.vmap(jax.grad(total), (None, 0, 0, 0, 0)))(weights, *singles)
    assert_same(jax.tree.map(lambda g: g.sum(0), each), expected)

    def mapped(weights):
        return jax.vmap(jax.checkpoint(total), (None, 0, 0, 0, 0))(weights, *singles).sum()

    assert_same(jax.jit(jax.grad(mapped))(weights), expected)


@pytest.mark.parametrize("way", ["shard_map", "unchecked", "explicit", "auto"])
def test_shared_weights_get_the_gradient_of_all_shards(rng, way):
    weights, batch = initial_weights(rng), utterances(rng, 4)
    expected = jax.jit(jax.value_and_grad(total))(weights, *batch)
    axis = AxisType.Auto if way == "auto" else AxisType.Explicit
    mesh = jax.make_mesh((2,), ("b",), (axis,), devices=jax.devices("cpu"))
    split, function = PartitionSpec("b"), losses
    if way != "auto":
        specs = {"in_specs": (PartitionSpec(), *[split] * 4), "out_specs": split}
        function = jax.shard_map(losses, mesh=mesh, **specs, check_vma=way != "unchecked")
    if way == "explicit":
        function = losses
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda *inputs: function(*inputs).sum()))
        assert_same(step(weights, *jax.device_put(batch, NamedSharding(mesh, split))), expected)


def test_automata_change_without_a_compilation(rng):
    scores, targets, lengths, _ = ctc_inputs(rng)
    d_loss, traces = np.float32([1, -2, 0.5]), []

    @jax.jit
    @jax.value_and_grad
    def step(leaves, fsa):
        traces.append(1)
        return ops.full_sum_loss(leaves[0], fsa, lengths, kind="logits", weights=leaves[1]) @ d_loss

    hmm = nativeops.hmm_fsa(targets, [3, 1, 2], skip=0)
    ends = nativeops.Fsa(hmm.edges, hmm.weights, hmm.start_end_states, hmm.start_end_states[1])
    for fsa in (nativeops.ctc_fsa(targets, [1, 3, 2]), hmm, ends):
        prepared = ops.prepare(fsa, edges=90, labels=5, states_each=10, edges_each=30)
        weights = normal(rng, 90)
        loss, (d_scores, d_weights) = step((scores, weights), prepared)
        given = {"d_loss": d_loss, "weights": weights[: fsa.num_edges], "weight_gradient": True}
        expected = nativeops.full_sum(scores, fsa, lengths, kind="logits", **given)
        close(loss, expected.loss @ d_loss)
        close(d_scores, expected.d_scores)
        close(d_weights, np.pad(expected.d_weights, (0, 90 - fsa.num_edges)))
    assert len(traces) == 1


def test_each_shard_may_have_automata_of_its_own(rng):
    scores, targets, *_ = ctc_inputs(rng, batch=4)
    bounds = {"edges": 60, "labels": 5, "states_each": 10, "edges_each": 30}
    halves = [ops.prepare(nativeops.ctc_fsa(half, None), **bounds) for half in np.split(targets, 2)]
    mesh = jax.make_mesh((2,), ("b",), (AxisType.Auto,), devices=jax.devices("cpu"))
    function = jax.shard_map(
        lambda scores, fsa: ops.full_sum_loss(scores, fsa, kind="logits"),
        mesh=mesh,
        in_specs=(PartitionSpec(None, "b"), PartitionSpec("b")),
        out_specs=PartitionSpec("b"),
    )
    joined = jax.tree.map(lambda *each: jnp.concatenate(each), *halves)
    expected = nativeops.ctc_loss(scores, targets, None, None, kind="logits").loss
    close(function(scores, joined), expected)
    with pytest.raises(ValueError, match="split joined automata"):
        ops.full_sum_loss(scores[:, :2], joined, kind="logits")


def test_shards_that_share_logits_and_take_different_branches(rng):
    logits, labels = normal(rng, 1, 5, 4), np.array([[1, 2]])
    frames = np.float32([[0, 0, 0, 0, 1], [0, 1, 0, 0, 0]])

    def loss(logits, frames):
        return ops.ctc_loss(logits, frames, labels, 0 * labels)

    mesh = jax.make_mesh((2,), ("b",), (AxisType.Auto,), devices=jax.devices("cpu"))
    split = PartitionSpec("b")
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    found = jax.jit(jax.grad(lambda logits: sharded(logits, frames).sum()))(logits)
    close(found, sum(jax.grad(lambda x, f=f: loss(x, f[None])[0])(logits) for f in frames))


def test_export_needs_fixed_shapes(rng):
    function, (z, w) = jax.jit(lambda z, w: ops.lstm2(z, w)[0]), lstm_inputs(rng)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("nativeops")]
    export = jax.export.export(function, disabled_checks=allowed)
    close(export(z, w).call(z, w), function(z, w))
    with pytest.raises(NotImplementedError, match="needs fixed"):
        export(jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 3, 20"), z.dtype), w)


def test_second_derivatives_and_tangents_are_refused(rng):
    weights, batch = initial_weights(rng), utterances(rng, 2)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.grad(lambda w: jax.grad(total)(w, *batch)["w"].sum())(weights)
    with pytest.raises((TypeError, NotImplementedError), match=r"forward-mode|first derivatives"):
        jax.jvp(lambda w: total(w, *batch), (weights,), (weights,))


def test_the_example_compiles_once(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples/jax")
    assert importlib.import_module("train_with_jax").main() == 0
    assert "compilations: 1" in capsys.readouterr().out


def test_the_shims_declarations_are_xlas():
    """Above all those that only a GPU uses."""
    same = {
        "Api::get_stream": "Api::XLA_FFI_Stream_Get",
        "Api::allocate": "Api::XLA_FFI_DeviceMemory_Allocate",
        "Api::free": "Api::XLA_FFI_DeviceMemory_Free",
        "CallFrame::context": "CallFrame::ctx",
        "GetStream::stream": "Stream_Get_Args::stream",
        "Allocate::alignment": "DeviceMemory_Allocate_Args::alignment",
        "Allocate::data": "DeviceMemory_Allocate_Args::data",
        "Free::data": "DeviceMemory_Free_Args::data",
    }
    source = '#include "python/shims/xla_abi.h"\n#include "xla/ffi/api/c_api.h"\n' + "".join(
        f"static_assert(offsetof(nops::shim::xla::{ours}) == offsetof(XLA_FFI_{theirs}));\n"
        for ours, theirs in ([name.replace("::", ", ") for name in pair] for pair in same.items())
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-I", ROOT, "-isystem"]
    done = subprocess.run([*command, jax.ffi.include_dir(), "-"], input=source, text=True)
    assert done.returncode == 0


def test_stored_classes():
    stored = pickle.loads((ROOT / "tests/python/stored/73cc3aa/jax_results.pickle").read_bytes())
    assert len(stored) == 4
    assert all(value is getattr(nativeops.jax, name) for name, value in stored.items())
