"""Changes a model's modules from PyTorch's classes to ours, and back."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from nativeops.torch._cell import LSTMCell
from nativeops.torch._ctc import CTCLoss
from nativeops.torch._module import LSTM

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.LSTMCell: LSTMCell, nn.CTCLoss: CTCLoss}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
# The options that change results, and the one value of each that PyTorch's modules have.
_NEUTRAL = {"rec_weight_dropout": 0.0, "kind": "log_prob"}


def _find(model: nn.Module, classes: Mapping[type, type]) -> dict[str, Any]:
    """The modules of exactly these classes, by path. A subclass may compute something else."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = model.named_modules(prefix="model")
    return {path: each for path, each in modules if type_before_parametrizations(each) in classes}


def _change_class(module: nn.Module, classes: Mapping[type, type]) -> None:
    cls = classes[type_before_parametrizations(module)]
    if is_parametrized(module):  # its class is generated, and deep copies share it
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls


def convert(model: Model) -> Model:
    """Makes every torch.nn.LSTM, LSTMCell and CTCLoss in a model ours, in place, and returns it.

    Only the modules' classes change. So parameters, hooks, parametrisations, sharing and training
    mode stay as they are, and an optimiser remains valid. Subclasses are left alone.
    """
    for module in _find(model, _OURS).values():
        _change_class(module, _OURS)
        if isinstance(module, LSTM):
            vars(module).pop("_flat_weights", None)  # which would keep replaced weights alive
    return model


def restore(model: Model) -> Model:
    """The reverse of `convert`, also for modules that were built as ours.

    An option that PyTorch's module lacks and that changes the results is an error, and then
    nothing is changed.
    """
    found = _find(model, _THEIRS)
    for path, module in found.items():
        for name, neutral in _NEUTRAL.items():
            if (value := getattr(module, name, neutral)) != neutral:
                raise ValueError(
                    f"{path}.{name} is {value!r}, which PyTorch's module cannot do: "
                    f"set it to {neutral!r} first"
                )
    for module in found.values():
        _change_class(module, _THEIRS)
        if isinstance(module, nn.LSTM):
            with torch.no_grad():  # a parametrised weight with a history could not be copied
                module._init_flat_weights()
    return model
