"""Changes a model's modules from PyTorch's classes to ours and back, or quantises them."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from nativeops._core.convert import choice
from nativeops._front.lstm import PRECISIONS
from nativeops.torch._cell import LSTMCell
from nativeops.torch._ctc import CTCLoss
from nativeops.torch._module import LSTM
from nativeops.torch._quantized import Quantized, QuantizedLSTM, QuantizedLSTMCell

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {nn.LSTM: LSTM, nn.LSTMCell: LSTMCell, nn.CTCLoss: CTCLoss}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}
_THEIRS |= {QuantizedLSTM: nn.LSTM, QuantizedLSTMCell: nn.LSTMCell}
_QUANTIZED: dict[type, type] = {
    **dict.fromkeys((nn.LSTM, LSTM, QuantizedLSTM), QuantizedLSTM),
    **dict.fromkeys((nn.LSTMCell, LSTMCell, QuantizedLSTMCell), QuantizedLSTMCell),
}
# The options that change results, and the one value of each that PyTorch's modules have.
_NEUTRAL = {"rec_weight_dropout": 0.0, "kind": "log_prob"}


def _written_class(cls: type) -> type:
    """The class behind those that PyTorch generates, for parametrisations and for FSDP2."""
    is_generated = cls.__module__.startswith(("torch.nn.utils.parametrize", "torch.distributed."))
    return _written_class(cls.__bases__[-1]) if is_generated else cls


def _find(model: nn.Module, classes: Mapping[type, type]) -> dict[str, Any]:
    """The modules of exactly these classes, by path. A subclass may compute something else."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = model.named_modules(prefix="model")
    return {path: each for path, each in modules if _written_class(type(each)) in classes}


def _changed(cls: type, classes: Mapping[type, type]) -> type:
    """A generated class is made anew, since other modules may share it."""
    if cls in classes:
        return classes[cls]
    bases = (*cls.__bases__[:-1], _changed(cls.__bases__[-1], classes))
    return type(cls.__name__, bases, dict(vars(cls)))


def _warn_of_subclasses(model: nn.Module, classes: Mapping[type, type], action: str) -> None:
    found, done = _find(model, classes), tuple(classes.values())
    left = [
        f"{path} ({type(each).__name__})"
        for path, each in model.named_modules(prefix="model")
        if isinstance(each, tuple(classes)) and not isinstance(each, done) and path not in found
    ]
    if left:
        message = f"{action} leaves subclasses alone, since they may compute something else"
        warnings.warn(f"{message}: {', '.join(left)}", stacklevel=3)


def convert(model: Model) -> Model:
    """Makes every torch.nn.LSTM, LSTMCell and CTCLoss in a model ours, in place, and returns it.

    Only the modules' classes change. So parameters, hooks, parametrisations, sharing and training
    mode stay as they are, and an optimiser remains valid. Subclasses are left alone, and
    named in a warning.
    """
    _warn_of_subclasses(model, _OURS, "convert")
    for module in _find(model, _OURS).values():
        module.__class__ = _changed(type(module), _OURS)
        if isinstance(module, LSTM):
            vars(module).pop("_flat_weights", None)  # which would keep replaced weights alive
    return model


def restore(model: Model) -> Model:
    """The reverse of `convert`, also for modules that were built as ours.

    A quantised module gets its rounded weights back as parameters. An option that PyTorch's module
    lacks and that changes the results is an error, and then nothing is changed.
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
        if isinstance(module, Quantized):
            module.unpack_parameters()
        module.__class__ = _changed(type(module), _THEIRS)
        if isinstance(module, nn.LSTM):
            with torch.no_grad():  # a parametrised weight with a history could not be copied
                module._init_flat_weights()
    return model


def quantize(model: Model, precision: str = "int8") -> Model:
    """A copy for inference on the CPU, whose LSTMs and LSTMCells run on packed weights.

    The copy is in eval mode, and holds their weight matrices only in that form, which serves any
    CPU. A backward pass through one of them is an error. Other modules are only copied.

    Args:
        model: With PyTorch's modules or ours. It is not changed.
        precision: "int8", "float16" or "float32".
    """
    choice("precision", precision, PRECISIONS)
    memo: dict[int, Any] = {}
    for path, module in _find(model, _QUANTIZED).items():
        for name, each in vars(module).items():
            if name.startswith(("weight_", "bias_")) and isinstance(each, torch.Tensor):
                raise ValueError(
                    f"{path}.{name} is set from outside, so it cannot be packed once: make it a "
                    "parameter first, with prune.remove, remove_weight_norm or their like"
                )
        if "_flat_weights" in vars(module):  # which may hold computed weights that deepcopy refuses
            memo[id(module._flat_weights)] = [None] * len(module._flat_weights)
    _warn_of_subclasses(model, _QUANTIZED, "quantize")
    if not any(isinstance(each, tuple(_QUANTIZED)) for each in model.modules()):
        warnings.warn("model has no LSTM or LSTMCell to quantise", stacklevel=2)
    with torch.inference_mode(False), torch.no_grad():
        twin = copy.deepcopy(model, memo).eval()
        for module in _find(twin, _QUANTIZED).values():
            _make_quantized(module, precision)
    return twin


def _make_quantized(module: Any, precision: str) -> None:
    if isinstance(module, Quantized):
        if module.precision == precision:
            return
        module.unpack_parameters()
    # A parametrisation is evaluated once. PyTorch's removal would reach the original too.
    computed = {name: getattr(module, name) for name in getattr(module, "parametrizations", ())}
    module.__class__ = _QUANTIZED[_written_class(type(module))]
    module._modules.pop("parametrizations", None)
    for name, weight in computed.items():
        module.register_parameter(name, nn.Parameter(weight))
    for name in ("_flat_weights", "_flat_weight_refs", "rec_weight_dropout", "variant"):
        vars(module).pop(name, None)
    module.precision = precision
    module.pack_parameters()
