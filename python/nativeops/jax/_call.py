"""An entry point as a custom call of XLA, with its gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from nativeops._core.calls import Values, outputs_for
from nativeops._core.descriptions import DTYPES, Argument
from nativeops._core.library import check, ffi, lib, load_pips_cublas, shim_path
from nativeops._core.place import Description
from nativeops._core.settings import is_checked, open_shim
from nativeops._core.structs import StructType
from nativeops._front.traced import Node
from nativeops._graphs.prepare import BOUNDS

_SHIM = open_shim(shim_path("libnativeops_xla.so"))
jax.ffi.register_ffi_target("nativeops", jax.ffi.pycapsule(_SHIM.nops_xla_cpu), "cpu")
jax.ffi.register_ffi_target("nativeops", jax.ffi.pycapsule(_SHIM.nops_xla_cuda), "CUDA")


def apply(node: Node, tensors: Values) -> Values:
    """Runs a call, or adds it to the function that is being traced."""
    if node.entry.needs_blas and jax.default_backend() == "gpu":
        load_pips_cublas()
    node = _in_training(node, False)
    outputs: Values = _compiled(node._replace(options=_Options(node.options)), alike(tensors))
    if is_checked():  # outside jit, the call is then made while the mode is on
        jax.block_until_ready(outputs)
    return outputs


class _Options(dict[str, Any]):
    """As a static argument of jit."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def alike(tensors: Values) -> Values:
    """The tensors, all sharded in the same way.

    This stands outside any custom rule or branch, so that JAX sums a shared input's gradient over
    the shards, and once.
    """
    axes = _varying_axes(tensors)
    return {name: _varying(_gathered(tensor), axes) for name, tensor in tensors.items()}


def _gathered(tensor: jax.Array) -> Any:
    """XLA cannot split a custom call, and under explicit sharding the types have to say so."""
    sharding = jax.typeof(tensor).sharding
    return jax.reshard(tensor, sharding.update(spec=jax.P())) if any(sharding.spec) else tensor


def _varying_axes(tensors: Values) -> frozenset[Any]:
    """The axes of an enclosing shard_map along which some tensor differs."""
    return frozenset().union(*(jax.typeof(t).manual_axis_type.varying for t in tensors.values()))


def _varying(tensor: jax.Array, axes: frozenset[Any]) -> Any:
    missing = axes - jax.typeof(tensor).manual_axis_type.varying
    return jax.lax.pcast(tensor, tuple(missing), to="varying") if missing else tensor


def _in_training(node: Node, training: bool) -> Node:
    """With `training` the call keeps what its gradient needs."""
    if "training" not in node.options:
        return node
    outputs = node.outputs + ("saved",) * training
    return node._replace(options={**node.options, "training": training}, outputs=outputs)


def _without_data(array: jax.ShapeDtypeStruct) -> Description:
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    return 0, DTYPES[array.dtype.name], lib.NOPS_MEMORY_HOST, array.shape, strides


def _shaped(argument: Argument, shape: Sequence[int], like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, argument.dtype if like is None else like.dtype)


def _results(node: Node, tensors: Values) -> dict[str, jax.ShapeDtypeStruct]:
    """The outputs' shapes and dtypes. The library checks the call's here, while JAX traces."""
    entry = node.entry
    for name, tensor in tensors.items():
        if any(map(jax.export.is_symbolic_dim, tensor.shape)):
            raise NotImplementedError(
                f"{name} has shape {tensor.shape}: nativeops needs fixed ones"
            )

    def as_laid_out(name: str, array: Any) -> jax.ShapeDtypeStruct:  # and as described
        shape, argument = array.shape, entry.inputs.get(name) or entry.outputs[name]
        if node.batch_major and argument.shape.startswith("T, B"):
            shape = (shape[1], shape[0], *shape[2:])
        return jax.ShapeDtypeStruct(shape, array.dtype)

    inputs = {name: as_laid_out(name, tensor) for name, tensor in tensors.items() if name != "ran"}
    names = [name for name in node.outputs if name not in ("saved", "ran")]
    results = outputs_for(entry, _shaped, names, inputs | dict(node.options))
    options = {name: value for name, value in node.options.items() if name not in BOUNDS}
    args = StructType(entry.struct_name, _without_data).fill(inputs | results, options)
    if "fsa.buffer" in tensors:
        args.fsa.bounds = [node.options[name] for name in BOUNDS]
    sizes = ffi.new("nops_sizes*")
    check(entry.query(ffi.NULL, args, sizes))
    results["saved"] = jax.ShapeDtypeStruct((sizes.saved_bytes,), np.uint8)
    ran = jax.ShapeDtypeStruct((), np.uint8)  # see python/shims/xla.cpp
    return {n: ran if n == "ran" else as_laid_out(n, results[n]) for n in node.outputs}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _custom_call(node: Node, tensors: Values) -> Values:
    results, axes = _results(node, tensors), _varying_axes(tensors)
    numbers = {"batch_major": node.batch_major, "max_scratch_bytes": node.max_scratch_bytes}
    attributes = {
        name: np.float32(value) if isinstance(value, float) else np.int64(value)
        for name, value in {**node.options, **numbers}.items()
    }
    call = jax.ffi.ffi_call("nativeops", list(results.values()), vmap_method="sequential")
    names = " ".join([*tensors, *results])
    outputs = call(*tensors.values(), entry=node.entry.name, tensors=names, **attributes)
    return {name: _varying(output, axes) for name, output in zip(results, outputs, strict=True)}


@_custom_call.defjvp
def _refuse_tangents(*_: object) -> NoReturn:
    raise NotImplementedError("nativeops has first derivatives only, in reverse mode")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(node: Node, tensors: Values) -> Values:
    return _custom_call(node, tensors)


def _forward(node: Node, primals: Values) -> tuple[Values, Any]:
    tensors = {name: primal.value for name, primal in primals.items()}
    training = _in_training(node, True)
    outputs = _custom_call(training._replace(outputs=(*training.outputs, "ran")), tensors)
    read = {"ran", *node.gradient(()).entry.inputs}
    kept = {name: each for name, each in (tensors | outputs).items() if name in read}
    # An empty array's shape says whether an input needs its gradient. The tree's structure must not
    # say it: under jit, calls that differ in this share one record of that structure.
    needed = {name: jnp.zeros((0, int(each.perturbed)), bool) for name, each in primals.items()}
    return {name: outputs[name] for name in node.outputs}, (kept, needed)


def _backward(node: Node, residuals: Any, cotangents: Values) -> tuple[Values]:
    kept, needed = residuals
    gradient = node.gradient([name for name, mark in needed.items() if mark.shape[1]])
    incoming = {
        f"d_{name}": cotangent
        for name, cotangent in cotangents.items()
        if f"d_{name}" in gradient.entry.inputs and not isinstance(cotangent, SymbolicZero)
    }
    found = _custom_call(gradient, kept | incoming) if incoming else {}
    return ({name: found.get(f"d_{name}") for name in needed},)


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)
# Outside jit too, shard_map takes such a rule only inside a compiled function.
_compiled = jax.jit(_differentiable, static_argnums=0)
