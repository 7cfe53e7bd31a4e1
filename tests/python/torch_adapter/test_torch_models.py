"""Random models in PyTorch, beside the same ones of its own modules in float64."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_helpers import needs_newer_pytorch
from torch_models import Model, results

import nativeops
import nativeops.torch as nt
from random_models import SEEDS, Blueprint, assert_agree
from support import ROOT, python

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore::FutureWarning")


def twins(seed):
    torch.manual_seed(seed)
    plan = Blueprint(seed)
    theirs = Model(plan)
    ours = nt.convert(copy.deepcopy(theirs))
    for layer in plan.layers:
        ours.layers[layer.name].variant = layer.variant
    return plan, ours, theirs.double(), torch.tensor(plan.x)


def by_functional_call(model, x, names):
    def loss(parameters):
        outputs = torch.func.functional_call(model, parameters, x)
        return outputs[0] @ model.d_loss, outputs

    gradients, outputs = torch.func.grad(loss, has_aux=True)(
        {name: model.get_parameter(name).detach() for name in names}
    )
    return [each.detach() for each in (*outputs, *gradients.values())]


def compiled(model, x, names):
    torch.compiler.reset()
    return results(model, x, names, torch.compile(model, backend="aot_eager", fullgraph=True))


TRANSFORMS = [
    results,
    lambda m, x, names: results(m, x, names, lambda x: checkpoint(m, x, use_reentrant=False)),
    by_functional_call,
    compiled,
    lambda m, x, names: results(m, x, names, torch.export.export(m, (x,)).module()),
]


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_a_random_model(seed):
    plan, ours, theirs, x = twins(seed)
    ours.fsa = nativeops.ctc_fsa(plan.targets, plan.target_lens) if plan.chance(0.4) else None
    if torch.__version__ < "2.5" and seed % len(TRANSFORMS) == 4:  # it cannot export an Fsa
        ours.fsa = None
    everything = [name for name, _ in ours.named_parameters()]
    frozen = {layer.name for layer in plan.layers if layer.is_frozen}
    trained = [name for name in everything if frozen.isdisjoint(name.split("."))]
    for names in (trained, plan.pick.sample(everything, 3)):
        for model in (ours, theirs):
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in names)
        found = TRANSFORMS[seed % len(TRANSFORMS)](ours, x, names)
        assert_agree(found, results(theirs, x.double(), names), names)


LOADS = """
import sys, torch, nativeops, nativeops.torch
others = [nativeops.hmm_fsa([[k % 4 + 1] * 2] * 3, None) for k in range(int(sys.argv[2]))]
from torch_models import results
found = []
for model, exported, x, names in torch.load(sys.argv[1], weights_only=False):
    found += results(model, x, names)
    found += [each.detach() for each in torch.export.load(exported).module()(x)]
torch.save(found, sys.argv[1])
"""


@needs_newer_pytorch
def test_stored_models_run_in_a_new_process_that_has_other_automata(tmp_path):
    jobs, expected = [], []
    for seed in SEEDS[:3]:
        plan, ours, theirs, x = twins(seed)
        ours.fsa = nativeops.ctc_fsa(plan.targets, plan.target_lens)
        path, names = tmp_path / f"{seed}.pt2", [name for name, _ in ours.named_parameters()]
        torch.export.save(torch.export.export(ours, (x,), strict=seed % 2 == 1), path)
        jobs.append((ours, path, x, names))
        truth = results(theirs, x.double(), names)
        expected += truth + truth[:2]
    torch.save(jobs, tmp_path / "jobs")
    python("-c", LOADS, tmp_path / "jobs", 5000, cwd=ROOT / "tests/python/torch_adapter")
    assert_agree(torch.load(tmp_path / "jobs"), expected)


class Search(nn.Module):
    def __init__(self, labels):
        super().__init__()
        self.fsa = nativeops.hmm_fsa([labels], None)

    def forward(self, scores):
        return nt.viterbi(scores, self.fsa, kind="cost").labels


@pytest.mark.parametrize("strict", [False, True])
@needs_newer_pytorch
def test_an_exported_graph_holds_each_of_its_automata(strict, tmp_path):
    class Both(nn.ModuleList):
        def forward(self, scores):
            return torch.cat([search(scores) for search in self])

    scores, path = torch.zeros(4, 1, 10), tmp_path / "both.pt2"
    model = Both([Search([1, 2, 3, 4]), Search([9, 8, 7, 6])])
    torch.export.save(torch.export.export(model, (scores,), strict=strict), path)
    del model
    gc.collect()
    labels = torch.export.load(path).module()(scores)
    assert labels.flatten().tolist() == [1, 2, 3, 4, 9, 8, 7, 6]


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_trace_holds_its_automata(tmp_path):
    scores = torch.zeros(4, 1, 10)
    torch.jit.trace(Search([1, 2, 3, 4]), scores).save(tmp_path / "traced")
    other = Search([9, 8, 7, 6])
    assert torch.jit.load(tmp_path / "traced")(scores).flatten().tolist() == [1, 2, 3, 4]
    assert other(scores).flatten().tolist() == [9, 8, 7, 6]
