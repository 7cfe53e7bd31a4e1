"""Gives errors the caller's names for the arguments, where those differ from C's."""

import re
from collections.abc import Mapping


class Renamed:
    """A `with` block, for a mapping from C's names to the caller's."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, (ValueError, TypeError, NotImplementedError)):
            words = re.split(r"(\w+)", str(error))
            error.args = ("".join([self._names.get(word, word) for word in words]),)
