"""A PyTorch without one of the private names that the adapter uses still works with it."""

import re

import pytest

from support import ROOT, python

ADAPTER = ROOT / "python/nativeops/torch"
NAMES = [
    "torch._C._are_functorch_transforms_active",
    "torch._C._len_torch_dispatch_stack",
    "torch.autograd._profiler_enabled",
    "torch._dynamo.variables.builder.VariableBuilder.wrap_module",
    "torch._dynamo.config.allow_rnn",
]

# PyTorch needs the name itself, so it is missing only while the adapter is imported.
WITHOUT = """
import copy, sys, torch
from unittest import mock
owner, _, name = sys.argv[1].rpartition(".")
if "_dynamo" in owner:
    import torch._dynamo
    owner, hidden = (owner, name) if name == "wrap_module" else owner.rsplit(".", 1)
else:
    hidden = name
owner = eval(owner)
value = getattr(owner, hidden)
setattr(owner, hidden, object()) if hidden == "config" else delattr(owner, hidden)
import nativeops.torch as nt
setattr(owner, hidden, value)

theirs, x = torch.nn.LSTM(3, 4), torch.randn(6, 2, 3)
ours = nt.convert(copy.deepcopy(theirs))
for model, ctc in ((ours, nt.ctc_loss), (theirs, torch.nn.functional.ctc_loss)):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        ctc(model(x)[0].log_softmax(-1), torch.tensor([[1], [2]]), (6, 5), (1, 1)).backward()
        optimizer.step()
torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
found = torch.func.grad(lambda x: ours(x)[0].sum())(x)
torch.testing.assert_close(found, torch.autograd.grad(theirs(x.requires_grad_())[0].sum(), x)[0])
compiled = torch.compile(lambda x: 2 * theirs(x)[0], backend="eager")
torch.testing.assert_close(compiled(x), 2 * ours(x)[0])
print("trained")
"""


@pytest.mark.parametrize("name", NAMES)
def test_training_and_pytorch_work_without_it(name):
    assert python("-c", WITHOUT, name).stdout == "trained\n"


def test_only_one_file_reaches_into_pytorch():
    private = re.compile(r"(?<![.\w])(torch|nn|fx|forward_ad)(\.\w+)*\._(?!_)\w+")
    # A subclass calls these methods of its base by the base's name.
    inherited = {"nn.Module._replicate_for_data_parallel"}
    found = {
        path.name
        for path in ADAPTER.glob("*.py")
        for match in private.finditer(re.sub(r"answers_to\(.*", "", path.read_text()))
        if match[0] not in inherited
    }
    assert found == {"_private.py"}
