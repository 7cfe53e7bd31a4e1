"""What release 1.0 stored must open in every later one. Add fixtures; never rewrite these."""

import copy
import pickle

import torch
from torch_helpers import assert_relative

import nativeops.torch as nt
from support import ROOT


def test_pickled_packed_weights():
    packed = pickle.loads((ROOT / "tests/python/stored/1.0/torch_packed.pickle").read_bytes())
    x, row = torch.ones(3, 1, 1), torch.tensor([[0.1, 0.2, 0.3, 0.4]])
    expected = nt.lstm2(x, row, w_in=-row, b=torch.tensor([1.0, 2, 3, 4]), gate_order="ifgo")
    assert_relative(nt.lstm2(x, packed)[0], expected[0])


def test_modules_saved_whole():
    stored = torch.load(ROOT / "tests/python/stored/1.0/torch_modules.pt", weights_only=False)
    assert len(stored["names"]) == 15
    for name, value in stored["names"].items():
        assert value is getattr(nt, name)
    lstm, ctc = stored["modules"]
    with lstm.packed_weights():
        y = lstm(torch.ones(4, 1, 2))[0]
    assert_relative(y, stored["y"])
    assert_relative(nt.restore(copy.deepcopy(lstm))(torch.ones(4, 1, 2))[0], stored["y"])
    assert_relative(lstm.double()(torch.ones(4, 1, 2).double())[0], stored["y"])
    assert ctc(y, [[1]], [4], [1]) == nt.ctc_loss(y, [[1]], [4], [1], kind="logits")


def test_traced_and_cached_graphs_find_their_operators():
    for schema in (ROOT / "tests/python/stored/1.0/torch_schemas.txt").read_text().splitlines():
        name = schema.removeprefix("nativeops::").partition("(")[0]
        assert str(getattr(torch.ops.nativeops, name).default._schema) == schema
