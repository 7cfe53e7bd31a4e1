"""Repeats a C call without the Python that led up to it, which takes longer than a small call.

`planned` watches a function fill a struct and call C. From that it makes a plan: the struct's
bytes, the size of the scratch, and where in the function's arrays each pointer lies. For later
arrays of the same layouts it only allocates the results, sets the pointers and calls. A plan holds
no array, address or value, so it cannot go stale, and C still checks every call.
"""

import os
import threading
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from nativeops._core.context import settings_for
from nativeops._core.descriptions import Entry
from nativeops._core.library import check, ffi
from nativeops._core.place import CPU, Place

_MOST_KEYS, _MOST_LAYOUTS_PER_KEY = 512, 8  # in each thread
_IMMUTABLE = (type(None), int, float, str, tuple, Entry)
_WORD = 8
# Outputs that a function may throw away. Its plan does not ask C for them.
_DISPENSABLE = ("status", "y_final")
_ABSENT = bytes(ffi.sizeof("nops_tensor"))

# Those of `calls.run`. They are to see every call, so no plan is used while there is one.
observers: list[Any] = []


class Made(NamedTuple):
    """A C call that has been made. It has two structs if the first names an `other_direction`."""

    entry: Entry
    context: Any
    structs: Sequence[tuple[Any, Mapping[str, Any]]]  # each with its tensors
    scratch_bytes: int


@dataclass(frozen=True, slots=True)
class _Plan:
    entry: Entry
    context: Any
    words: "array[int]"  # the structs
    pointers: list[tuple[int, int, int]]  # a word, the array that it points into, and how far
    allocators: list[Callable[[], Any]]  # of the results
    scratch: tuple[int, int] | None  # its word and size
    link: tuple[int, int] | None  # the word of other_direction, and the second struct's offset


# A test of the arrays' layouts, and their plan. Without one, such calls are not watched again.
_Guarded: TypeAlias = tuple[Callable[..., bool], _Plan | None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.plans: dict[Hashable, tuple[_Guarded, ...]] = {}  # they hold this thread's contexts
        self.made: list[Made] | None = None  # while a function is being watched


_thread = _Thread()
os.register_at_fork(after_in_child=lambda: _thread.plans.clear())  # a child has fewer threads


def note(made: Made) -> None:
    """Tells the `planned` that is watching, if there is one."""
    if _thread.made is not None:
        _thread.made.append(made)


def planned(
    function: Callable[[], Sequence[Any]],
    place: Place,
    arrays: Sequence[Any],
    options: tuple[Any, ...],
) -> Sequence[Any]:
    """`function()`, by a plan once the same layouts and options have come twice.

    Args:
        function: It returns the new arrays that C writes, and leaves reading and writing all
            values to C. It may take views. Where it copies an array or calls C twice, it just gets
            no plan.
        place: The one that it calls on.
        arrays: The arrays that it uses; None is absent.
        options: Its name, and all else that it depends on.
    """
    thread, key = _thread, None
    if observers or thread.made is not None:
        return function()
    try:
        types = tuple(map(type, (*arrays, *options)))  # since 1 == 1.0 == True
        key = settings_for(place), types, arrays[0].shape, options
        known = thread.plans.get(key)
    except (AttributeError, TypeError, RuntimeError):  # no array, or an option without a hash
        key, known = None, None
    if known is None:
        if key is not None and all(isinstance(each, _IMMUTABLE) for each in options):
            if len(thread.plans) >= _MOST_KEYS:
                thread.plans.clear()
            thread.plans[key] = ()
        return function()

    given = [each for each in arrays if each is not None]
    for matches, plan in known:
        if matches(*given):
            return _follow(plan, place, given) if plan else function()
    are_distinct = len(set(map(id, given))) == len(given)
    guard = place.guard(given) if are_distinct and len(known) < _MOST_LAYOUTS_PER_KEY else None
    if guard is None:
        return function()
    made = thread.made = []
    try:
        results = function()
    finally:
        thread.made = None
    try:
        plan = _plan(made[0], place, given, results) if len(made) == 1 else None
    except _AliasError:  # such as overlapping views. The next call may tell them apart
        return results
    thread.plans[key] = ((guard, plan), *known)
    return results


def _follow(plan: _Plan, place: Place, given: list[Any]) -> list[Any]:
    results = [allocate() for allocate in plan.allocators]
    addresses, words = place.addresses(given + results), plan.words[:]
    for word, index, offset in plan.pointers:
        words[word] = addresses[index] + offset
    if plan.scratch:
        _owner, words[plan.scratch[0]] = place.scratch(plan.scratch[1])
    if plan.link:
        words[plan.link[0]] = words.buffer_info()[0] + plan.link[1]
    if place.backend == CPU:
        check(plan.entry.function(plan.context, ffi.from_buffer(words)))
    else:
        words[plan.entry.struct.offset_of("stream") // _WORD] = place.stream()
        with place.current():
            check(plan.entry.function(plan.context, ffi.from_buffer(words)))
    return results


class _AliasError(Exception):
    """A pointer lies in more than one array."""


def _span(place: Place, array: Any) -> tuple[int, int, int]:
    """An array's address, its lowest byte, and one past its highest. An empty one has no bytes."""
    if not array.nbytes:
        return 0, 0, 0
    address, _, _, shape, strides = place.describe(array)
    low, high, size = address, address + array.itemsize, array.itemsize
    for extent, stride in zip(shape, strides, strict=True):
        reach = (extent - 1) * stride * size
        low, high = (low + reach, high) if reach < 0 else (low, high + reach)
    return address, low, high


def _plan(made: Made, place: Place, given: list[Any], results: Sequence[Any]) -> _Plan | None:
    """None unless C was given nothing but views of these arrays, and wrote the results whole."""
    entry, arrays = made.entry, [*given, *results]
    try:
        spans = [_span(place, each) for each in arrays]
    except KeyError:  # a dtype that C does not take
        return None
    words, pointers, written = array("Q"), [], [0] * len(arrays)
    for args, tensors in made.structs:
        first, raw = len(words), bytearray(ffi.buffer(args))
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            offset, (address, low, high) = entry.struct.offsets[name], _span(place, tensor)
            around = [k for k, span in enumerate(spans) if span[1] <= low < high <= span[2]]
            if len(around) > 1:
                raise _AliasError
            if around:
                (index,) = around
                pointers.append((first + offset // _WORD, index, address - spans[index][0]))
                written[index] += tensor.nbytes if name in entry.outputs else 0
            elif name in _DISPENSABLE and entry.outputs[name].is_optional:
                raw[offset : offset + len(_ABSENT)] = _ABSENT
            else:
                return None
        words.frombytes(raw)
    allocators = [found for each in results if (found := place.allocator(each))]
    if len(allocators) < len(results) or written[len(given) :] != [r.nbytes for r in results]:
        return None
    scratch = link = None
    if entry.scratch:
        scratch = entry.struct.offsets["scratch"] // _WORD, made.scratch_bytes
    if len(made.structs) > 1:
        link = entry.struct.offset_of("other_direction") // _WORD, entry.struct.struct_size
    return _Plan(entry, made.context, words, pointers, allocators, scratch, link)
