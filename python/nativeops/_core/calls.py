"""The one way into the C operations, for every array library and backend.

`call` is three steps, which an adapter may also take one by one. `arguments_for` converts the
inputs, `outputs_for` allocates the outputs, and `run` provides the workspace, calls with the
thread's context and raises on failure. The checked mode and recording hang on `run`.
A call whose layouts have come before follows a plan: see plans.py.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from nativeops._core import convert, plans
from nativeops._core.context import context_for
from nativeops._core.descriptions import DTYPES, Entry
from nativeops._core.library import check, ffi
from nativeops._core.place import CPU, CUDA_MEMORY, HOST_MEMORY, Place
from nativeops._core.structs import PACK_TENSOR

DEFAULT_SCRATCH_CAP = 1 << 30
# The outputs that are computed on request, and the flags that ask for them in every adapter.
REQUESTS = {"d_scores": "gradient", "d_weights": "weight_gradient", "posteriors": "posteriors"}
_SIZES = ffi.typeof("nops_sizes*")

# A struct's tensors and options.
Fields: TypeAlias = tuple[dict[str, Any], dict[str, float]]


class Prepared(NamedTuple):
    """Prepared automata: the fields of their bounds, and the buffer as an array of the place."""

    bounds: Mapping[str, int]
    buffer: Any


class Direction(NamedTuple):
    """The arguments of `call` for one direction of an LSTM."""

    values: dict[str, Any]
    outputs: dict[str, Any]
    sources: dict[str, Any] | None


@dataclass
class Call:
    """The arguments of one `run`, as an observer sees them."""

    entry: Entry
    place: Place
    tensors: dict[str, Any]
    options: Mapping[str, float]
    fsa: Prepared | None
    max_scratch_bytes: int | None
    sources: Mapping[str, Any]


class Observer(Protocol):
    """Watches calls. It must invoke `proceed` once, and let its exception through."""

    def __call__(self, call: Call, proceed: Callable[[], None]) -> None: ...


observers: list[Observer] = plans.observers


def is_recording() -> bool:
    """Whether calls are being recorded, so that a forward call should keep its `sources`."""
    return bool(observers)


def arguments_for(entry: Entry, place: Place, values: Mapping[str, Any]) -> Fields:
    """The input tensors and the options as C takes them.

    Values that the entry point has no use for are left out, so one mapping serves backward too.
    """
    tensors: dict[str, Any] = {}
    options: dict[str, float] = {}
    inputs = entry.inputs
    for name, value in values.items():
        if name not in inputs:
            continue
        argument = inputs[name]
        if argument.dtypes:
            if value is not None or not argument.is_optional:
                tensors[name] = place.convert(argument, value)
        elif argument.choices:
            options[name] = convert.choice(name, value, argument.choices)
        elif argument.holds == "flag":
            options[name] = convert.flag(name, value)
        elif argument.holds == "real":
            options[name] = convert.real(name, value)
        else:
            options[name] = value if type(value) is int else convert.integer(name, value)
    return tensors, options


def outputs_for(
    entry: Entry,
    place: Place,
    names: Iterable[str],
    inputs: Mapping[str, Any],
    fsa: Prepared | None = None,
) -> dict[str, Any]:
    """Uninitialised outputs, in the shapes that follow from the inputs'."""
    if fsa is not None:
        inputs = {**inputs, **{"fsa.bounds." + key: bound for key, bound in fsa.bounds.items()}}
    extents, outputs = entry.extents(inputs), {}
    for name in names:
        argument = entry.outputs[name]
        like = inputs.get(argument.gradient_of)
        outputs[name] = place.empty(argument, argument.shape_from(extents), like)
    return outputs


def put_scratch(raw: Any, offset: int, place: Place, count: int) -> object:
    """Writes a scratch tensor into a struct's bytes. Keep the result until the call is made."""
    # C is told `count`, not the size of the reused block, so earlier calls cannot change a bit.
    owner, address = place.scratch(count)
    memory = HOST_MEMORY if place.backend == CPU else CUDA_MEMORY
    PACK_TENSOR[1](raw, offset, address, DTYPES["uint8"], memory, 1, count, 1)
    return owner


def execute(
    entry: Entry,
    place: Place,
    tensors: dict[str, Any],
    options: Mapping[str, float],
    fsa: Prepared | None = None,
    max_scratch_bytes: int | None = None,
    checking: bool | None = None,
    other: Fields | None = None,
) -> None:
    """`run` without observers or plans.

    `checking` overrides the checked mode. `other` fills the struct of `other_direction`.
    """
    context = context_for(place, checking, entry.needs_blas)
    args, raw = entry.struct.fill(place, tensors, options)
    second = []
    if other is not None:
        second = [(entry.struct.fill(place, *other)[0], other[0])]
        args.other_direction = second[0][0]
    automata = {}
    if fsa is not None:
        args.fsa.bounds, automata["fsa.buffer"] = fsa.bounds, fsa.buffer
        entry.struct.put(raw, place, automata)
    answer = ffi.new(_SIZES)
    check(entry.query(context, args, answer))

    for buffer in entry.buffers:
        if (count := getattr(answer, buffer.shape)) and tensors.get(buffer.name) is None:
            tensors[buffer.name] = place.allocate(count)
            entry.struct.put(raw, place, {buffer.name: tensors[buffer.name]})

    count = answer.scratch_bytes
    if max_scratch_bytes is not None:
        if max_scratch_bytes < answer.min_scratch_bytes:
            raise ValueError(
                f"{entry.name}: max_scratch_bytes is {max_scratch_bytes}, but this call needs "
                f"at least {answer.min_scratch_bytes}"
                + (", and its gradient may need more" if entry.gradient else "")
            )
        count = min(count, max_scratch_bytes)
    elif count > DEFAULT_SCRATCH_CAP:
        count = max(DEFAULT_SCRATCH_CAP, answer.min_scratch_bytes)
    owner = entry.scratch and put_scratch(raw, entry.struct.offsets["scratch"], place, count)
    if place.backend == CPU:
        check(entry.function(context, args))
    else:
        args.stream = ffi.cast("void*", place.stream())
        with place.current():
            check(entry.function(context, args))
    del owner
    plans.note(plans.Made(entry, context, [(args, tensors | automata), *second], count))


def _execute_by_plan(
    entry: Entry,
    place: Place,
    tensors: dict[str, Any],
    options: Mapping[str, float],
    fsa: Prepared | None = None,
    max_scratch_bytes: int | None = None,
    other: Fields | None = None,
) -> None:
    missing = [each.name for each in entry.buffers if tensors.get(each.name) is None]

    def new_buffers() -> list[Any]:
        execute(entry, place, tensors, options, fsa, max_scratch_bytes, other=other)
        return [tensors[name] for name in missing if tensors.get(name) is not None]

    bounds, buffer = (tuple(fsa.bounds.items()), fsa.buffer) if fsa else (None, None)
    arrays: tuple[Any, ...] = (*tensors.values(), buffer)
    rest: tuple[Any, ...] = entry, tuple(tensors), tuple(options.items()), bounds, max_scratch_bytes
    if other is not None:
        arrays, rest = (*arrays, *other[0].values()), (*rest, *other[0], *other[1].items())
    if buffers := plans.planned(new_buffers, place, arrays, rest):
        tensors.update(zip(missing, buffers, strict=True))


def run(
    entry: Entry,
    place: Place,
    tensors: dict[str, Any],
    options: Mapping[str, float],
    fsa: Prepared | None = None,
    max_scratch_bytes: int | None = None,
    sources: Mapping[str, Any] | None = None,
) -> None:
    """Calls an entry point.

    `tensors` and `options` hold the struct's fields by name, outputs included; None is absent.
    A buffer that the call writes, such as `saved`, is added to `tensors` if it is missing.
    `sources` holds the arrays behind an opaque buffer, which only a recording reads: z and c0
    for `saved` in backward, and the weights and their `precision` for `packed`.
    """
    if not observers:
        _execute_by_plan(entry, place, tensors, options, fsa, max_scratch_bytes)
        return

    seen = Call(entry, place, tensors, options, fsa, max_scratch_bytes, sources or {})
    proceed = partial(execute, entry, place, tensors, options, fsa, max_scratch_bytes)
    for observer in tuple(observers):
        proceed = partial(observer, seen, proceed)
    proceed()


def call(
    entry: Entry,
    place: Place,
    values: Mapping[str, Any],
    outputs: Mapping[str, Any],
    fsa: Prepared | None = None,
    sources: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Runs an operation on `values`, which may include max_scratch_bytes, and gives its outputs.

    Those of `outputs` that are None are allocated, and so are those that every call needs.
    """
    entry = entry.giving(outputs)
    tensors, options = arguments_for(entry, place, values)
    results = {**dict.fromkeys(entry.required), **outputs}
    if missing := [name for name, output in results.items() if output is None]:
        results |= outputs_for(entry, place, missing, tensors, fsa)
    budget = values.get("max_scratch_bytes")
    budget = None if budget is None else convert.byte_count("max_scratch_bytes", budget)
    run(entry, place, tensors | results, options, fsa, budget, sources)
    return results


def call_directions(entry: Entry, place: Place, directions: Sequence[Direction]) -> None:
    """`call` for an LSTM's one or two directions, which on a GPU share their launches."""
    if observers or len(directions) == 1:  # a recording holds each as a call of its own
        for values, outputs, sources in directions:
            call(entry, place, values, outputs, sources=sources)
        return
    (tensors, options), other = (arguments_for(entry, place, each.values) for each in directions)
    second = other[0] | directions[1].outputs, other[1]
    _execute_by_plan(entry, place, tensors | directions[0].outputs, options, other=second)
