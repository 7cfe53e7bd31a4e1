"""Registers an entry point as an operator of torch.library.

custom_op and register_autograd would do much of this. But the first imports the compiler at its
first call, and the second walks the schema at every call, in time quadratic in its arguments: for
an LSTM, longer than a frame takes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from nativeops._core import calls
from nativeops._core.descriptions import ENTRIES
from nativeops._core.plans import planned
from nativeops.torch._place import TorchPlace, advise_huge_pages
from nativeops.torch._tensors import refuse_tangent

Values: TypeAlias = dict[str, Any]

_LIBRARY: Any = torch.library.Library("nativeops", "DEF")
# Whether a transform of torch.func, such as grad or vmap, has yet to see the call.
in_transform = torch._C._are_functorch_transforms_active


class Operator:
    """torch.ops.nativeops.<name>, which passes its arguments to C under their own names.

    The schema is written out because stored and cached graphs hold it: it must not follow the
    entry point when that grows. The first argument is a tensor on the call's device. An output
    that was not asked for is an empty tensor. The gradient of `x` is called `d_x`.

    Args:
        entry: The entry point.
        schema: The name and the arguments.
        outputs: Their names.
        gradient: The operator that backward calls. Without one, backward is an error.
    """

    # Then torch.compile keeps it out of CUDA graphs, whose replay would not read the host again.
    reads_the_host = True
    # Whether `allocate` and `compute` together are a function that `planned` takes.
    has_plans = False

    def __init__(
        self, entry: str, schema: str, outputs: str, gradient: "Operator | None" = None
    ) -> None:
        self.entry, self.outputs, self.gradient = ENTRIES[entry], outputs.split(), gradient
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order]
        # A PyTorch without the tag captures no graph that has a tensor on the host.
        if self.reads_the_host and hasattr(torch.Tag, "cudagraph_unsafe"):
            tags.append(torch.Tag.cudagraph_unsafe)
        self._name = name = _LIBRARY.define(
            f"{schema} -> ({', '.join('Tensor' for _ in self.outputs)})", tags=tags
        )
        self._overload = getattr(torch.ops.nativeops, name).default
        arguments = self._overload._schema.arguments
        self.names = [each.name for each in arguments]
        self._defaults = [(a.name, False if str(a.type) == "bool" else None) for a in arguments]
        self._others = [each.name for each in arguments if "Tensor" not in str(each.type)]
        self._tensors_of = itemgetter(
            *(k for k, n in enumerate(self.names) if n not in self._others)
        )
        self._others_of = itemgetter(*map(self.names.index, self._others))
        self._function = self._new_function(torch.autograd.Function, self._dispatch)
        self._function_unwatched = self._new_function(torch.autograd.Function, self.run_unwatched)
        self._function_at_level = self._new_function(_SingleLevelFunction, self._dispatch_at_level)
        _LIBRARY.impl(name, partial(self._kernel, True), "CPU")
        _LIBRARY.impl(name, partial(self._kernel, True), "CUDA")
        _LIBRARY.impl(name, partial(self._autograd_kernel, False), "Autograd")
        torch.library.register_fake(self._overload, partial(self._kernel, False), lib=_LIBRARY)

    def __call__(self, **given: Any) -> Values:
        """The outputs by name. An argument that is not given is None, or False."""
        values = [given.get(name, default) for name, default in self._defaults]
        # A trip through the dispatcher costs as much as a small call's arithmetic.
        if not is_unwatched(values):
            is_direct = _autograd_comes_first(values)
            results = self._autograd_kernel(True, *values) if is_direct else self._overload(*values)
        elif is_tracked(values) and not torch.is_inference_mode_enabled():
            results = self._function_unwatched.apply(*self._requesting(values, True))
        else:
            results = self.run_unwatched(values)
        return dict(zip(self.outputs, results))  # noqa: B905 - not traced with `strict`

    # ---- What an operation may override ----------------------------------------------------------

    def wanted(self, given: Values) -> Iterable[str]:
        """The outputs that a call asks for."""
        requests = calls.REQUESTS
        return [name for name in self.outputs if name not in requests or given[requests[name]]]

    def rounds_gradient(self, given: Values) -> bool:
        """Whether d_scores has the dtype of 16-bit scores: not while it is yet to be scaled."""
        return given.get("d_loss") is not None

    def allocate(self, given: Values, place: TorchPlace) -> Values:
        """The outputs that are wanted or that C requires. This is the shape function too."""
        names = self.wanted(given)
        entry = self.entry.giving(names)
        return calls.outputs_for(entry, place, {*names, *entry.required}, given)

    def compute(self, given: Values, place: TorchPlace, outputs: Values) -> None:
        """Fills the outputs."""
        calls.call(self.entry, place, given, outputs)

    def run_unwatched(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """The outputs of a call that need not be seen to pass through the dispatcher."""
        if not self.has_plans:
            return self._dispatch(values)
        place, options = TorchPlace(values[0].device), (self._name, *self._others_of(values))
        return planned(partial(self._dispatch, values), place, self._tensors_of(values), options)

    def request(self, given: Values, is_direct: bool) -> None:
        """Sets the flags by which forward prepares for backward.

        It runs only where autograd tracks the call, which code in front of the operator cannot
        know under vmap or in a traced graph. Through the dispatcher the flags must not depend on
        who is tracing, since they shape the outputs; a direct call has gone past it.
        """

    def keep(self, ctx: Any, given: Values, outputs: Values) -> None:
        """Moves `given` into the context after forward, for `kept`."""
        ctx.rest = {name: given.pop(name) for name in self._others}
        ctx.names = list(given)
        ctx.save_for_backward(*given.values())

    def differentiate(self, ctx: Any, gradients: Values, needed: list[str]) -> Values:
        """The gradients of the `needed` inputs, from the outputs', which are None for zero."""
        raise NotImplementedError

    # ---- Kernels ---------------------------------------------------------------------------------

    def _named(self, values: Sequence[Any]) -> Values:
        """The dispatcher leaves out the last arguments where they have their defaults."""
        return dict(zip(self.names, values)) | dict(self._defaults[len(values) :])  # noqa: B905

    def _kernel(self, has_data: bool, *values: Any) -> tuple[Tensor, ...]:
        given, first = self._named(values), values[0]
        place = TorchPlace(first.device, self.rounds_gradient(given))
        outputs = self.allocate(given, place)
        if has_data:
            for output in outputs.values():
                advise_huge_pages(output)
            self.compute(given, place, outputs)
        return tuple([outputs[n] if n in outputs else first.new_empty(0) for n in self.outputs])

    def _dispatch(self, values: Sequence[Any]) -> Sequence[Tensor]:
        with torch._C._AutoDispatchBelowAutograd():
            return self._overload(*values)  # type: ignore[no-any-return]

    def _dispatch_at_level(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """For one of torch.func's nested levels, each of which calls the autograd kernel.

        A Function turns differentiation off, which would hide the call from the outer levels.
        """
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return self._dispatch(values)

    def _autograd_kernel(self, is_direct: bool, *values: Any) -> Any:
        if forward_ad._current_level >= 0:  # under jvp of grad, the tangents show only here
            for name, value in self._named(values).items():
                refuse_tangent(name, value)
        if not is_tracked(values):
            return self._dispatch(values)
        if is_direct or not in_transform():
            return self._function.apply(*self._requesting(values, is_direct))
        with enable_single_level_autograd_function():
            return self._function_at_level.apply(*self._requesting(values, is_direct))

    def _requesting(self, values: Sequence[Any], is_direct: bool) -> Iterable[Any]:
        given = self._named(values)
        if self.gradient:
            self.request(given, is_direct)
        return given.values()

    def _new_function(self, base: type, run: Callable[[Sequence[Any]], Sequence[Tensor]]) -> Any:
        def forward(ctx: Any, *values: Any) -> tuple[Tensor, ...]:
            results = tuple(run(values))
            ctx.set_materialize_grads(False)
            if self.gradient:
                given = dict(zip(self.names, values, strict=True))
                self.keep(ctx, given, dict(zip(self.outputs, results, strict=True)))
            return results

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        return type(f"Nativeops_{self._name}_", (base,), methods)

    def _backward(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not self.gradient:
            raise NotImplementedError("nativeops has first derivatives only: its backward has none")
        needed = [name for name, need in zip(self.names, ctx.needs_input_grad, strict=True) if need]
        named = {"d_" + name: each for name, each in zip(self.outputs, gradients, strict=True)}
        found = self.differentiate(ctx, named, needed)
        return tuple([found.get("d_" + name) if name in needed else None for name in self.names])


def kept(ctx: Any) -> Values:
    """What `Operator.keep` has saved."""
    return {**ctx.rest, **dict(zip(ctx.names, ctx.saved_tensors, strict=True))}


def is_unwatched(values: Sequence[Any]) -> bool:
    """Whether no compiler, tracer, transform, mode or profiler would miss a call of an operator."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function(values)
        or in_transform()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    )


def is_tracked(values: Sequence[Any]) -> bool:
    """Whether autograd has to record a call."""
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


def _autograd_comes_first(values: list[Any]) -> bool:
    """Whether the dispatcher would hand a call straight to its autograd kernel."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_inference_mode_enabled()
        or torch.overrides.has_torch_function(values)
        or in_transform()
        or torch._C._get_tracing_state() is not None
    )
