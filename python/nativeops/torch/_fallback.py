"""When a module's call goes PyTorch's own way, because the kernels cannot serve it."""

from typing import Any

import torch
from torch import Tensor, fx, nn

from nativeops.torch._watchers import in_forward_mode, is_onnx_export, is_traced

_SERVED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def needs_pytorch(module: nn.Module, given: Tensor) -> bool:
    """Whether the kernels cannot serve a call of the module on this input."""
    if given.dtype not in _SERVED_DTYPES:  # a mismatch is left to the kernels' error
        return all(each.dtype == given.dtype for each in module.parameters())
    return not is_served(given) or in_forward_mode() or (is_traced() and is_onnx_export())


def is_served(tensor: Tensor) -> bool:
    """Whether the kernels take its dtype and its device."""
    on_device = tensor.is_cpu or tensor.is_meta or (tensor.is_cuda and torch.version.hip is None)
    return on_device and tensor.dtype in _SERVED_DTYPES


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has a hook that runs before or after its forward."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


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
