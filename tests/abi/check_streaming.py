"""Usage: check_streaming.py PROGRAM. Checks the built examples/streaming against PyTorch."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save
from torch.nn.utils import prune

INT8_BOUND = 1.5e-2


def check(program, folder):
    def stream(model, frames, *prefix):
        (folder / "model").write_bytes(model)
        command = [program, folder / "model", *prefix]
        return subprocess.run(command, input=frames, capture_output=True)

    torch.manual_seed(0)
    x = torch.randn(50, 40)
    frames = x.numpy().tobytes()
    for options in ({}, {"bidirectional": True}, {"proj_size": 30, "bias": False}):
        lstm = torch.nn.LSTM(40, 100, num_layers=3, **options)
        whole = save(torch.nn.ModuleDict({"encoder": lstm}).state_dict(), {"format": "pt"})
        done = stream(whole, frames, "encoder.")
        assert done.returncode == 0, done.stderr
        y = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(50, -1)
        expected = lstm(x)[0].detach()
        error = float((y - expected).norm() / expected.norm())
        assert 1e-3 < error < INT8_BOUND, error  # a smaller one would not be int8's
        print(f"streaming in int8 with {options} is within {error:.1e} of PyTorch")

    torch.save(lstm.state_dict(), folder / "lstm.pt")
    model = save(lstm.state_dict())
    pruned = prune.l1_unstructured(torch.nn.LSTM(40, 8, 2), "weight_hh_l1", 0.3)
    assert stream(model, b"").returncode == 0
    for wrong_model, wrong_frames, message in [
        (b"", frames, b"not a safetensors file"),
        ((folder / "lstm.pt").read_bytes(), frames, b"not a safetensors file"),
        (model[:-1], frames, b"the file ends within"),
        (model.replace(b"[400,40]", b"[900,40]"), frames, b"of its stated size"),
        (whole, frames, b"give its PREFIX"),
        (save(pruned.state_dict()), frames, b"Remove pruning"),
        (save(lstm.half().state_dict()), frames, b"after .float()"),
        (model, frames[:-1], b"ends within a frame"),
    ]:
        done = stream(wrong_model, wrong_frames)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        check(sys.argv[1], Path(folder))
