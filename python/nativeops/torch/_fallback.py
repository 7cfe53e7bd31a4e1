"""When a module's call goes PyTorch's own way, because the kernels cannot serve it."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

_SERVED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def needs_pytorch(module: nn.Module, given: Tensor) -> bool:
    """Whether the kernels cannot serve a call of the module on this input."""
    if given.dtype not in _SERVED_DTYPES:  # a mismatch is left to the kernels' error
        return all(each.dtype == given.dtype for each in module.parameters())
    return (
        not is_served(given) or forward_ad._current_level >= 0 or (is_traced() and is_onnx_export())
    )


def is_served(tensor: Tensor) -> bool:
    """Whether the kernels take its dtype and its device."""
    on_device = tensor.is_cpu or tensor.is_meta or (tensor.is_cuda and torch.version.hip is None)
    return on_device and tensor.dtype in _SERVED_DTYPES


def is_traced() -> bool:
    """Whether the call is being compiled, exported or traced by TorchScript."""
    return torch.compiler.is_compiling() or torch._C._get_tracing_state() is not None


def is_onnx_export() -> bool:
    """Whether either of the exporters is at work."""
    return torch.onnx.is_in_onnx_export()


# The compiler, which the exporter may use, takes PyTorch's function for False. This makes it call
# ours, as torch.compiler.assume_constant_result would at the price of importing the compiler.
is_onnx_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after the module's forward."""
    everywhere = nn.modules.module
    own = module._forward_pre_hooks or module._forward_hooks
    return bool(own or everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks)


def as_fx_leaf(module: nn.Module, cls: type[nn.Module], given: fx.Proxy, *others: Any) -> Any:
    """Records a call of `cls.forward` as one node, as torch.fx does for torch.nn's modules."""
    tracer: Any = given.tracer
    # The node calls the whole module, so whatever has been traced around forward would run twice.
    if module is tracer.root or has_hooks(module) or type(module).forward is not cls.forward:
        raise fx.proxy.TraceError(
            f"torch.fx cannot trace into nativeops.torch.{cls.__name__}, as it must where that is "
            "the root, has a hook or has its forward overridden: put it inside another module, "
            "and name it in the tracer's is_leaf_module"
        )
    while others and others[-1] is None:  # so that the graph also serves torch.nn's module
        others = others[:-1]
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (given, *others), {})
