"""Nested data with arrays in one safetensors file, with a version and a checksum. No pickle."""

import contextlib
import hashlib
import io
import json
import math
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ppo.errors import InputError
from ppo.interfaces import State
from ppo.utils.files import write_atomically
from ppo.utils.plain import pack, unpack

METADATA_KEY = "ppo"
FORMAT_VERSION = 3  # of checkpoints. Other kinds of file have theirs, which is no higher.
MAX_HEADER_BYTES = 100_000_000  # of safetensors, for the metadata and the list of tensors together
SPILLED, SPILLED_VERSION = "$spilled", 2


def write_archive(path: Path, kind: str, content: State, version: int = 1) -> None:
    arrays: dict[str, np.ndarray] = {}
    header = {"format_version": version, "kind": kind, **pack(content, "", arrays)}
    data = _serialized(header, arrays) or _spilled(header, arrays)
    # Not `save_file`, which is not atomic and makes the file private to its owner.
    write_atomically(path, data)


def read_archive(path: Path, kind: str) -> State:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = _header(file.metadata() or {}, path, kind)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if SPILLED in header:
            header, arrays = _unspilled(arrays)
        if header.pop("checksum") != _checksum(header, arrays):
            raise ValueError("its checksum doesn't match")
        return unpack(header, arrays)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror or error}.") from None
    except safetensors.SafetensorError:
        raise InputError(
            f"{path} is not a whole {kind}: it is cut short, corrupt, or of another format."
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is corrupt: {error}.") from None


def is_archive(path: Path) -> bool:
    with (
        contextlib.suppress(OSError, safetensors.SafetensorError),
        safetensors.safe_open(path, "np"),
    ):
        return True
    return False


def _serialized(header: State, arrays: dict[str, np.ndarray]) -> bytes | None:
    """The file, or None if safetensors' header can't hold so much, or a tensor's name."""
    text = json.dumps(header | {"checksum": _checksum(header, arrays)}, allow_nan=False)
    with contextlib.suppress(safetensors.SafetensorError, UnicodeEncodeError):
        data = safetensors.numpy.save(arrays, {METADATA_KEY: text})
        if int.from_bytes(data[:8], "little") <= MAX_HEADER_BYTES:
            return data
    return None


def _spilled(header: State, arrays: dict[str, np.ndarray]) -> bytes:
    """A file of two tensors: the JSON with a list of the arrays, and their bytes end to end."""
    header = header | {"format_version": max(header["format_version"], SPILLED_VERSION)}
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    whole = {"header": header | {"checksum": _checksum(header, arrays)}, "arrays": listed}
    parts = {
        "json": json.dumps(whole, allow_nan=False).encode(),
        "bytes": b"".join(array.tobytes() for array in arrays.values()),
    }
    tensors = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
    stub = {"format_version": header["format_version"], "kind": header["kind"], SPILLED: True}
    return safetensors.numpy.save(tensors, {METADATA_KEY: json.dumps(stub)})


def _unspilled(tensors: dict[str, np.ndarray]) -> tuple[State, dict[str, np.ndarray]]:
    whole, stream = json.loads(tensors["json"].tobytes()), io.BytesIO(tensors["bytes"].data)
    arrays = {}
    for name, dtype, shape in whole["arrays"]:
        data = bytearray(stream.read(math.prod(shape) * np.dtype(dtype).itemsize))
        arrays[name] = np.frombuffer(data, dtype).reshape(shape)
    return whole["header"], arrays


def _header(metadata: dict[str, str], path: Path, kind: str) -> State:
    if METADATA_KEY not in metadata:
        raise InputError(f"{path} is a safetensors file, but not a {kind} of this trainer.")
    header = json.loads(metadata[METADATA_KEY])
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {header['format_version']}, which is newer than this "
            f"release reads ({FORMAT_VERSION}). Upgrade brisk-ppo."
        )
    if header["kind"] != kind:
        raise InputError(f"{path} holds a {header['kind']!s:.40}, where a {kind} is due.")
    return header


def _checksum(header: State, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode(errors="replace"))
        digest.update(array.tobytes())
    return digest.hexdigest()
