"""Frame-by-frame decoding with packed weights, timed at the C API against one long call."""

from typing import Any

import torch
from torch import Tensor

from nativeops._core.context import context_for
from nativeops._core.descriptions import ENTRIES
from nativeops._core.library import check, ffi, lib
from nativeops._ops.packed import pack
from nativeops.torch._place import TorchPlace

from .lstm import TOLERANCES, largest_error
from .measure import OURS, Contender, Goal, Results, Workload, sgemm_flops

WHOLE = "one long call"


def streaming(frames: int, cells: int, *, slowdown: float) -> Workload:
    """One sequence with z given. The argument structs are filled before the clock starts."""
    z = torch.randn(frames, 1, 4 * cells)
    w = torch.randn(cells, 4 * cells) / cells**0.5
    place = TorchPlace(z.device)
    packed = pack(place, {"w": w}, "ifgo")
    options = {"gate_order": lib.NOPS_GATES_IFGO}

    def in_calls_of(count: int) -> Contender:
        y, state = torch.empty(frames, 1, cells), torch.zeros(2, 1, cells)
        carried = {"y0": state[0], "c0": state[1], "y_final": state[0], "c_final": state[1]}
        calls: list[dict[str, Any]] = [
            {"z": z_part, "y": y_part, "packed": packed, **carried}
            for z_part, y_part in zip(torch.split(z, count), torch.split(y, count), strict=True)
        ]
        fill, sizes = ENTRIES["lstm_forward"].struct.fill, ffi.new("nops_sizes*")
        args, _ = fill(place, calls[0], options)
        check(lib.nops_lstm_forward_sizes(context_for(place), args, sizes))
        scratch = place.allocate(sizes.scratch_bytes)
        structs = [fill(place, {**call, "scratch": scratch}, options)[0] for call in calls]

        def run(_kept: tuple[Tensor, ...] = (z, packed, scratch)) -> Tensor:
            context = context_for(place)
            state.zero_()
            for args in structs:
                check(lib.nops_lstm_forward(context, args))
            return y

        return Contender(run, lambda y: {"y": y.clone()})

    def reference() -> Results:
        outputs = []
        h = c = torch.zeros(1, cells, dtype=torch.float64)
        exact = w.double()
        for frame in z.double():
            i, f, g, o = (frame + h @ exact).chunk(4, dim=1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return {"y": torch.stack(outputs)}

    return Workload(
        f"{frames} C calls of T=1 B=1 H={cells}, packed",
        {OURS: in_calls_of(1), WHOLE: in_calls_of(frames)},
        (Goal((WHOLE,), 1 / slowdown),),
        TOLERANCES,
        reference,
        largest_error,
        lambda: 8 * cells * cells * frames / sgemm_flops(),
    )
