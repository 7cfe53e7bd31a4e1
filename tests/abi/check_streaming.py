"""Usage: check_streaming.py PROGRAM. Checks the built examples/streaming against PyTorch."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

EXPORT = Path(__file__).parents[2] / "examples/streaming/export.py"
INT8_BOUND = 1.5e-2


def check(program, folder):
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(40, 100, num_layers=2), torch.randn(50, 40)
    torch.save(lstm.state_dict(), folder / "lstm.pt")
    subprocess.run([sys.executable, EXPORT, folder / "lstm.pt", folder / "model"], check=True)
    model, frames = (folder / "model").read_bytes(), x.numpy().tobytes()

    def stream(model, frames):
        (folder / "model").write_bytes(model)
        return subprocess.run([program, folder / "model"], input=frames, capture_output=True)

    done = stream(model, frames)
    assert done.returncode == 0, done.stderr
    y = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32).view(50, 100)
    expected = lstm(x)[0].detach()
    error = float((y - expected).norm() / expected.norm())
    assert 1e-3 < error < INT8_BOUND, error  # a smaller one would not be int8's

    for wrong_model, wrong_frames, message in [
        (b"", frames, b"not a model"),
        ((folder / "lstm.pt").read_bytes(), frames, b"not a model"),
        (b"LSTM" + bytes(6), frames, b"not a model"),
        (b"LSTM" + b"\xff" * 6, frames, b"its header calls for"),
        (model[:-1], frames, b"its header calls for"),
        (model + b"\0", frames, b"its header calls for"),
        (model, frames[:-1], b"ends within a frame"),
    ]:
        done = stream(wrong_model, wrong_frames)
        assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    print(f"streaming in int8 is within {error:.1e} of PyTorch")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        check(sys.argv[1], Path(folder))
