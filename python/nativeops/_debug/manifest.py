"""The stored form of one recorded call: a folder of dump files, and a manifest written last.

A recording is data only. A manifest names no file: each tensor's file is `<field>.dump`, and only
the fields of the operation's struct are taken.
"""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nativeops._core.convert import NUMPY_DTYPES
from nativeops._core.descriptions import DTYPES, ENTRIES
from nativeops._core.structs import StructType
from nativeops._debug.dump import open_regular
from nativeops._graphs.prepare import FIELDS

FORMAT = "nativeops-call"
VERSION = 1
FILE_NAME = "manifest.json"
FSA_FIELDS = {f"fsa.{name}": name for name in FIELDS}
_MAX_BYTES = 1 << 20
_FOLDER = re.compile(r"call-([0-9]{1,18})")


def call_folder(recording: Path, number: int) -> Path:
    """Where a recording keeps a call."""
    return recording / f"call-{number:06d}"


def call_folders(recording: Path) -> list[tuple[int, Path]]:
    """A recording's calls, whole or not, in order."""
    matches = ((_FOLDER.fullmatch(path.name), path) for path in recording.iterdir())
    return sorted((int(match[1]), path) for match, path in matches if match)


@dataclass
class Layout:
    """A tensor of a call. `axes` lists its axes from the outermost in memory to the innermost."""

    dtype: str
    shape: list[int]
    axes: list[int]

    @property
    def nbytes(self) -> int:
        """The size of its data."""
        return math.prod(self.shape) * NUMPY_DTYPES[self.dtype].itemsize


@dataclass
class Manifest:
    """Every input has a dump file, and so has every output unless the call raised `error`."""

    operation: str
    release: str
    library: str
    backend: str
    device_name: str
    threads: int
    checked: bool
    file: str
    line: int
    pid: int
    time: str
    options: dict[str, float]
    max_scratch_bytes: int | None
    error: str | None
    inputs: dict[str, Layout] = field(default_factory=dict)
    outputs: dict[str, Layout] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """The manifest file."""
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("operation", "release", "library", "backend", "device_name"), (str,)),
    **dict.fromkeys(("file", "time"), (str,)),
    **dict.fromkeys(("threads", "line", "pid"), (int,)),
    **dict.fromkeys(("options", "inputs", "outputs"), (dict,)),
    "checked": (bool,),
    "max_scratch_bytes": (int, type(None)),
    "error": (str, type(None)),
}


def _layout(name: str, content: Any) -> Layout:
    def integers(key: str) -> list[int]:
        values = content.get(key)
        if type(values) is not list or any(type(v) is not int or v < 0 for v in values):
            raise ValueError(f"the {key} of {name} is {values!r}")
        return values

    if type(content) is not dict or content.get("dtype") not in list(DTYPES):
        raise ValueError(f"{name} has no dtype that an operation takes")
    shape, axes = integers("shape"), integers("axes")
    if len(shape) > 4 or sorted(axes) != list(range(len(shape))):
        raise ValueError(f"{name} has shape {shape} with axes {axes}")
    return Layout(content["dtype"], shape, axes)


def _parse(content: Any) -> Manifest:
    if type(content) is not dict or content.get("format") != FORMAT:
        raise ValueError("not the manifest of a nativeops call")
    if type(content.get("version")) is not int:
        raise ValueError("version is missing, or has the wrong type")
    if content["version"] != VERSION:
        raise ValueError(
            f"it has format version {content['version']}, but this release of nativeops "
            f"reads version {VERSION}: upgrade it"
        )
    for key, types in _TYPES.items():
        if key not in content or type(content[key]) not in types:
            raise ValueError(f"{key} is missing, or has the wrong type")
    manifest = Manifest(**{key: content[key] for key in _TYPES})

    entry = ENTRIES.get(manifest.operation)
    if entry is None:
        raise ValueError(f"unknown operation {manifest.operation!r}")
    options = {name for name, each in entry.inputs.items() if not (each.dtypes or "." in name)}
    options |= {"precision"} if "packed" in entry.inputs else set()
    for name, value in manifest.options.items():
        is_real = name in entry.inputs and entry.inputs[name].holds == "real"
        if name not in options - {"stream"} or type(value) is not (float if is_real else int):
            raise ValueError(f"{entry.name} has no option {name} = {value!r}")
    # Any of the struct's tensors: a backward call holds inputs of its forward call too.
    inputs = StructType(entry.struct_name).offsets.keys() - entry.outputs - {"scratch"}
    if "fsa.buffer" in inputs:
        inputs = inputs - {"fsa.buffer"} | set(FSA_FIELDS)
    for tensors, known in ((manifest.inputs, inputs), (manifest.outputs, entry.outputs)):
        for name in tensors:
            if name not in known:
                raise ValueError(f"{entry.name} has no such tensor: {name!r}")
            tensors[name] = _layout(name, tensors[name])
    return manifest


def read_manifest(folder: Path) -> Manifest:
    """Reads and checks a call's manifest. Keys that it does not know are ignored."""
    path = folder / FILE_NAME
    with open_regular(path) as (file, size):
        if size > _MAX_BYTES:
            raise ValueError(f"{path}: {size} bytes are too many for a manifest")
        try:
            return _parse(json.load(file))
        except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"{path}: not valid JSON: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
