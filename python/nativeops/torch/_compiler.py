"""Lets torch.compile trace a subclass of torch.nn.LSTM.

It refuses them all unless `allow_rnn` is set. Setting that for good would change how the program's
other recurrent modules compile, so it is set only while the compiler looks at one of ours.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

_BUILDER = "torch._dynamo.variables.builder"


class _AfterImport:
    """A finder for sys.meta_path that calls `action` on a module once it has been imported."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = exec_module
        return spec


def allow_in_compiler(cls: type) -> None:
    """Takes effect when the compiler is imported, which is too slow to do for every program."""

    def allow(builder: ModuleType) -> None:
        wrap_any = builder.VariableBuilder.wrap_module

        def wrap_module(self: Any, value: torch.nn.Module) -> Any:
            if not isinstance(value, cls):
                return wrap_any(self, value)
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_any(self, value)

        builder.VariableBuilder.wrap_module = wrap_module

    if _BUILDER in sys.modules:
        allow(sys.modules[_BUILDER])
    else:
        sys.meta_path.insert(0, _AfterImport(_BUILDER, allow))
