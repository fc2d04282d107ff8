"""One safetensors file, with a JSON document, a format version and a checksum in its header."""

import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from .writing import write_atomically

Arrays = dict[str, NDArray[Any]]

_OPENERS = {"model": "pp.load", "posterior": "pp.Posterior.load", "guide": "pp.Guide.load"}
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class Format(NamedTuple):
    """A kind of file. Each has its own line of versions."""

    kind: str  # "model", "posterior", ...; also the header's key for the document
    version: int  # the one that is written, and the latest that can be read


def write(path: Path, form: Format, document: Any, arrays: Arrays) -> None:
    text = json.dumps(document, allow_nan=False, separators=(",", ":"))
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"ppmodels_format": str(form.version), form.kind: text}
    header["sha256"] = _checksum(text, arrays)
    write_atomically(path, safetensors.numpy.save(arrays, header))


def read(path: Path, form: Format) -> tuple[Any, Arrays, int]:
    """The document, its arrays, and the number of their format."""
    with path.open("rb") as file:
        header, start = _header(path, file, form.kind)
        _check_version(path, header["ppmodels_format"], form.version)
        content = start + file.read()  # not mapped: the file may be overwritten while it is in use
    try:
        arrays = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Copy or save it again."
        ) from None
    if form.kind not in header or header.get("sha256") != _checksum(header[form.kind], arrays):
        raise ValueError(
            f"{path} was damaged or altered after it was saved: its checksum does not match. "
            "Copy or save it again."
        )
    try:
        return json.loads(header[form.kind]), arrays, int(header["ppmodels_format"])
    except (ValueError, RecursionError):
        raise ValueError(
            f"{path} is not a {form.kind} saved by ppmodels: it holds no JSON."
        ) from None


def _header(path: Path, file: BinaryIO, kind: str) -> tuple[dict[str, str], bytes]:
    """The metadata, and the bytes read so far. A foreign file is refused before it is read."""
    foreign = f"{path} is not a {kind} saved by ppmodels"
    start = file.read(10)
    length = int.from_bytes(start[:8], "little")
    if len(start) < 10:
        raise ValueError(f"{path} is empty or truncated: it has only {len(start)} bytes.")
    if start[8:] != b'{"' or not 2 <= length <= _LONGEST_HEADER:
        is_pickle = start.startswith((b"\x80", b"PK"))
        hint = " It looks like a pickle or a zip archive, which `load` never opens."
        raise ValueError(f"{foreign}.{hint if is_pickle else ''}")
    start += file.read(length - 2)
    if len(start) < 8 + length:
        raise ValueError(f"{path} is truncated: it ends inside its header. Copy or save it again.")
    try:
        header = json.loads(start[8:]).get("__metadata__")
    except (ValueError, RecursionError):
        raise ValueError(f"{foreign}, or is damaged: its header is not JSON.") from None
    if not isinstance(header, dict) or "ppmodels_format" not in header:
        raise ValueError(f"{foreign}: it is a safetensors file of some other program.")
    for other, opener in _OPENERS.items():
        if other in header and kind not in header:
            raise ValueError(f"{path} holds a {other}, and not a {kind}. Open it with {opener}.")
    return header, start


def _check_version(path: Path, version: Any, latest: int) -> None:
    if not (isinstance(version, str) and version.isdecimal() and int(version) > 0):
        raise ValueError(f"{path} is damaged: its format version is {version!r}.")
    if int(version) > latest:
        raise ValueError(
            f"{path} was saved by a newer ppmodels, in format {version}; this one reads up to "
            f"format {latest}. Upgrade with: pip install --upgrade ppmodels"
        )


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        little = array.astype(array.dtype.newbyteorder("<"), copy=False)
        digest.update(json.dumps([name, little.dtype.str, array.shape]).encode())
        digest.update(little.tobytes())
    return digest.hexdigest()
