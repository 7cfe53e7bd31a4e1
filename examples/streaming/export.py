"""Writes the weights of a torch.nn.LSTM to the file that main.cpp reads.

    python export.py CHECKPOINT MODEL

CHECKPOINT comes from `torch.save(lstm.state_dict(), path)`. MODEL is little-endian: the four bytes
"LSTM"; the numbers of layers, inputs and cells as uint16; and for each layer `weight_ih`,
`weight_hh` and the sum of its biases, as float32.
"""

import struct
import sys
from pathlib import Path

import torch


def export(state: dict[str, torch.Tensor], path: Path) -> None:
    """The weights stay float32: packed ones suit only one CPU and one version of the library."""
    if "weight_ih_l0" not in state or "weight_ih_l0_reverse" in state or "weight_hr_l0" in state:
        raise ValueError(
            "expected the state_dict of the LSTM alone, such as model.lstm.state_dict(), with one "
            "direction and no projection"
        )
    layers = sum(name.startswith("weight_ih_l") for name in state)
    gates, inputs = state["weight_ih_l0"].shape
    with path.open("wb") as file:
        file.write(struct.pack("<4s3H", b"LSTM", layers, inputs, gates // 4))
        for k in range(layers):
            bias = torch.zeros(gates)
            if f"bias_ih_l{k}" in state:
                bias = state[f"bias_ih_l{k}"].float() + state[f"bias_hh_l{k}"].float()
            for weights in (state[f"weight_ih_l{k}"], state[f"weight_hh_l{k}"], bias):
                file.write(weights.float().numpy(force=True).astype("<f4").tobytes())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    export(torch.load(sys.argv[1], map_location="cpu", weights_only=True), Path(sys.argv[2]))
