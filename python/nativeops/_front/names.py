"""Gives errors a drop-in function's names for the arguments, where those differ from C's."""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def renaming(**names: str) -> Callable[[Function], Function]:
    """A decorator. The keywords are C's names, and their values are the function's."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renamed(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except (ValueError, TypeError, NotImplementedError) as error:
                words = re.split(r"(\w+)", str(error))
                error.args = ("".join([names.get(word, word) for word in words]),)
                raise

        return cast(Function, renamed)

    return decorate
