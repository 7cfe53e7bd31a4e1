"""The shim's ops, one for each entry point, and their gradients.

python/shims/tensorflow.cpp says how an entry point's arguments become those of its op.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from nativeops._core.calls import Values
from nativeops._core.descriptions import ENTRIES, Argument, Entry
from nativeops._core.library import load_pips_cublas, shim_path
from nativeops._core.settings import open_shim
from nativeops._front.traced import Node

Function = TypeVar("Function", bound=Callable[..., Any])

_SHIM = shim_path("libnativeops_tensorflow.so")
OPS = tf.load_op_library(str(_SHIM))  # TensorFlow has to be the first to load it
open_shim(_SHIM)


def as_written(function: Function) -> Function:
    """Keeps AutoGraph out, since nothing here branches on a tensor."""
    kept: Function = tf.autograph.experimental.do_not_convert(function)
    return kept


def _field(name: str) -> str:
    return name.replace(".", "_")


def _is_input(argument: Argument) -> bool:
    """Whether an op has it among its inputs or outputs, not its attributes."""
    return bool(argument.dtypes) or (argument.holds == "number" and not argument.choices)


def refuse_xla() -> None:
    """XLA's own refusal would come later, and name only the missing kernel."""
    if not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            "nativeops cannot run under jit_compile=True, which Keras sets by itself where "
            "TensorFlow sees a GPU: pass jit_compile=False to model.compile(), or to this "
            "tf.function. Functions that it calls may still be compiled"
        )


def apply(node: Node, tensors: Values) -> Values:
    """Runs an entry point's op, or adds it to the graph."""
    refuse_xla()
    entry = node.entry
    if entry.needs_blas and tf.config.list_physical_devices("GPU"):
        load_pips_cublas()
    arguments: Values = {"max_scratch_bytes": node.max_scratch_bytes}
    arguments["batch_major"] = tf.int32 if node.batch_major else tf.bool
    for name, argument in entry.inputs.items():
        value = tensors.get(name, node.options.get(name))
        if name != "stream" and _is_input(argument):
            if tf.is_tensor(value) and not argument.dtypes:
                value = tf.cast(value, tf.int64)
            arguments[_field(name)] = [] if value is None else [value]
        elif value is not None:
            arguments[f"{name}_value"] = value if argument.holds == "real" else int(value)
    outputs = node.outputs
    if node.options.get("training") and "saved" in entry.outputs:
        outputs += ("saved",)
    for name in outputs:
        like = tensors.get(entry.outputs[name].gradient_of)
        dtype = entry.outputs[name].dtypes[0] if like is None else like.dtype
        arguments |= {f"{name}_count": 1, f"{name}_type": tf.as_dtype(dtype)}
    results = getattr(OPS, f"nativeops_{entry.name}")(**arguments)
    return {name: getattr(results, name)[0] for name in outputs}


def _read(entry: Entry, op: Any) -> tuple[Node, Values, list[str]]:
    """The arguments of `apply` that made an op, and the names of its inputs in their order."""

    def present(arguments: dict[str, Argument]) -> list[str]:
        names = [name for name, each in arguments.items() if name != "stream" and _is_input(each)]
        return [name for name in names if op.get_attr(_field(name) + "_count")]

    given = dict(zip(present(entry.inputs), op.inputs, strict=True))
    tensors = {name: each for name, each in given.items() if entry.inputs[name].dtypes}
    options = {name: each for name, each in given.items() if name not in tensors}
    others = [name for name, each in entry.inputs.items() if not _is_input(each)]
    options |= {name: op.get_attr(f"{name}_value") for name in others}
    batch_major = op.get_attr("batch_major") != tf.bool
    outputs, budget = tuple(present(entry.outputs)), op.get_attr("max_scratch_bytes")
    return Node(entry, options, outputs, batch_major, budget), tensors, list(given)


def _refuse_second_derivatives(op: Any, gradients: tuple[Any, ...]) -> list[Any]:
    """TensorFlow builds graphs for them in case they are needed, so those fail only when run."""
    message = "nativeops has first derivatives only: its gradients have none"
    if tf.executing_eagerly():
        raise NotImplementedError(message)
    unused = [tf.reduce_all(tf.equal(each, 0)) for each in gradients if each is not None]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(unused), [message])]):
        return [tf.identity(tf.zeros_like(x)) if x.dtype.is_floating else None for x in op.inputs]


def _gradient(entry: Entry, op: Any, *gradients: Any) -> list[Any]:
    node, tensors, names = _read(entry, op)
    if any(entry.outputs[name].gradient_of for name in node.outputs):
        return _refuse_second_derivatives(op, gradients)
    skipped = getattr(op, "skip_input_indices", None) or ()  # which a GradientTape sets
    backward = node.gradient([name for index, name in enumerate(names) if index not in skipped])
    given = {f"d_{n}": g for n, g in zip(node.outputs, gradients, strict=True) if g is not None}
    if not given.keys() & backward.entry.inputs.keys():
        return [None] * len(names)
    if "saved" in entry.outputs and "saved" not in node.outputs:
        given |= apply(node._replace(options={**node.options, "training": True}), tensors)
    elif "saved" in entry.outputs:
        given |= zip(node.outputs, op.outputs, strict=True)
    read = {name: each for name, each in (tensors | given).items() if name in backward.entry.inputs}
    found = apply(backward, {name: tf.convert_to_tensor(each) for name, each in read.items()})
    return [found.get(f"d_{name}") for name in names]


_GRADIENT_ENTRIES = {each.gradient for each in ENTRIES.values()}
for _entry in ENTRIES.values():
    _name = "Nativeops" + _entry.name.title().replace("_", "")
    if _entry.gradient or _entry.name in _GRADIENT_ENTRIES:
        _function = functools.partial(_gradient, _entry)
        _function.__name__ = f"{_name}Grad"  # type: ignore[attr-defined]
        tf.RegisterGradient(_name)(_function)
    else:
        tf.no_gradient(_name)
tf.no_gradient("NativeopsPrepareFsa")
tf.no_gradient("NativeopsStaircaseFsa")
