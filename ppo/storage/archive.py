"""Nested data with arrays in one safetensors file, with a version and a checksum. No pickle."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from ppo.errors import InputError
from ppo.interfaces import State
from ppo.utils.files import write_atomically
from ppo.utils.plain import pack, unpack

METADATA_KEY = "ppo"
FORMAT_VERSION = 2  # the newest. A file has the oldest version that can hold it.


def write_archive(path: Path, kind: str, content: State, version: int = 1) -> None:
    arrays: dict[str, np.ndarray] = {}
    header = {"format_version": version, "kind": kind, **pack(content, "", arrays)}
    text = json.dumps(header | {"checksum": _checksum(header, arrays)}, allow_nan=False)
    # Not `save_file`, which is not atomic and makes the file private to its owner.
    write_atomically(path, safetensors.numpy.save(arrays, {METADATA_KEY: text}))


def read_archive(path: Path, kind: str) -> State:
    try:
        with safetensors.safe_open(path, "np") as file:
            header = _header(file.metadata() or {}, path, kind)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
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
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
