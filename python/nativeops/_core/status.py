"""What became of each sequence of a call."""

import enum

from nativeops._core.library import lib


class Status(enum.IntEnum):
    """The values in a result's `status`: for each sequence, the highest that applies."""

    OK = lib.NOPS_SEQUENCE_OK
    NO_PATH = lib.NOPS_SEQUENCE_NO_PATH
    NOT_FINITE = lib.NOPS_SEQUENCE_NOT_FINITE
    BAD_INDEX = lib.NOPS_SEQUENCE_BAD_INDEX
