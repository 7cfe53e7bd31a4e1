"""Registers an operator with torch.library, from a dataclass of its arguments.

custom_op and register_autograd would do much of this. But the first imports the compiler at its
first call, and the second walks the schema at every call, in time quadratic in its arguments: for
an LSTM, longer than a frame takes.
"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import torch
from torch import Tensor

from nativeops.torch._place import TorchPlace, advise_huge_pages

Arguments = TypeVar("Arguments")
Operator: TypeAlias = Callable[..., tuple[Tensor, ...]]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    int | None: "int?",
    float: "float",
    bool: "bool",
    str: "str",
}
_LIBRARY: Any = torch.library.Library("nativeops", "DEF")


class Derivative(NamedTuple):
    """`request(arguments)` sets the flags by which forward prepares for backward.

    It runs only where autograd tracks the call, which code in front of the operator cannot know
    under vmap or in a traced graph. `keep(ctx, inputs, outputs)` runs after forward.

    `backward(ctx, *gradients)` is given None for an output without a gradient, and returns those
    of the leading inputs.
    """

    request: Callable[..., None]
    keep: Callable[..., None]
    backward: Callable[..., Sequence[Tensor | None]]


def _refuse(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("nativeops has first derivatives only: its backward has no gradient")


_NO_DERIVATIVE = Derivative(lambda _: None, lambda *_: None, _refuse)


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _autograd_kernel(
    name: str, arguments: type[Any], operator: Operator, derivative: Derivative
) -> Operator:
    def below_autograd(*values: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*values)

    def forward(ctx: Any, *values: Any) -> tuple[Tensor, ...]:
        outputs = below_autograd(*values)
        ctx.set_materialize_grads(False)
        derivative.keep(ctx, values, outputs)
        return outputs

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = derivative.backward(ctx, *gradients)
        needs = enumerate(ctx.needs_input_grad)
        return tuple(found[k] if need and k < len(found) else None for k, need in needs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Nativeops_{name}_", (torch.autograd.Function,), methods)

    def kernel(*values: Any) -> tuple[Tensor, ...]:
        if not (torch.is_grad_enabled() and any(map(_requires_grad, values))):
            return below_autograd(*values)
        if torch._C._are_functorch_transforms_active():
            raise NotImplementedError(
                "torch.func's grad, vjp and jacrev do not work through nativeops: use backward(), "
                "torch.autograd.grad or torch.autograd.functional.jacobian"
            )
        given = arguments(*values)
        derivative.request(given)
        outputs: tuple[Tensor, ...] = function.apply(*vars(given).values())
        return outputs

    return kernel


def _autograd_comes_first(values: tuple[Any, ...]) -> bool:
    """Whether the dispatcher would hand a call straight to its autograd kernel."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_inference_mode_enabled()
        or torch.overrides.has_torch_function(values)
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
    )


def define(
    name: str,
    arguments: type[Arguments],
    allocate: Callable[[Arguments], Sequence[Tensor]],
    compute: Callable[..., None],
    *,
    outputs: int,
    derivative: Derivative = _NO_DERIVATIVE,
) -> Operator:
    """Defines torch.ops.nativeops.<name>.

    `allocate(arguments)` makes the outputs, the first of them on the call's device, and is the
    shape function too. `compute(arguments, place, *outputs)` fills them. An output that was not
    asked for is `absent`.
    """

    def kernel(*values: Any) -> tuple[Tensor, ...]:
        given = arguments(*values)
        results = allocate(given)
        for result in results:
            advise_huge_pages(result)
        compute(given, TorchPlace(results[0].device), *results)
        return tuple(results)

    def shapes(*values: Any) -> tuple[Tensor, ...]:
        return tuple(allocate(arguments(*values)))

    declared = fields(arguments)  # type: ignore[arg-type]
    inputs = ", ".join(f"{_SCHEMA_TYPES[field.type]} {field.name}" for field in declared)
    tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order)
    _LIBRARY.define(f"{name}({inputs}) -> ({', '.join(['Tensor'] * outputs)})", tags=tags)
    operator: Operator = getattr(torch.ops.nativeops, name).default
    _LIBRARY.impl(name, kernel, "CPU")
    _LIBRARY.impl(name, kernel, "CUDA")
    autograd_kernel = _autograd_kernel(name, arguments, operator, derivative)
    _LIBRARY.impl(name, autograd_kernel, "Autograd")
    torch.library.register_fake(f"nativeops::{name}", shapes, lib=_LIBRARY)

    def call(*values: Any) -> tuple[Tensor, ...]:
        # A trip through the dispatcher costs as much as a small call's arithmetic.
        return autograd_kernel(*values) if _autograd_comes_first(values) else operator(*values)

    return call


def absent(like: Tensor) -> Tensor:
    """Stands for an output that was not asked for."""
    return like.new_empty(0)


def status_for(scores: Tensor) -> Tensor:
    """A status per sequence. Every call has one, since a recording of failures goes by it."""
    return scores.new_empty(scores.shape[1], dtype=torch.int32)
