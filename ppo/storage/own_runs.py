"""Tell the runs that this user has trained from a stranger's, so that their code needs no trust.

Nothing in a run's folder can vouch for it, since a stranger could write the same. So training
leaves an empty file in the user's home, named by a digest of the folder's place and of all that
loading would run. A checkpoint that matches can only repeat what its reader has run already.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import json
import os
from pathlib import Path

from ppo.interfaces import State
from ppo.storage.trust import named_code
from ppo.utils.files import expand_path
from ppo.utils.importing import split_name
from ppo.utils.plain import pack

# The entries of a checkpoint that name code, or hold its arguments.
RECIPE = "config", "policy", "architecture", "planner"


def note_own_run(folder: Path, content: State) -> None:
    """Where the note can't be written, the run needs trust as any other does."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if (note := _note(folder, content)) and not note.exists():
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.touch()


def is_own_run(folder: Path, content: State) -> bool:
    with contextlib.suppress(OSError, RuntimeError, TypeError, ValueError, AttributeError):
        return bool((note := _note(folder, content)) and note.is_file())
    return False


def _note(folder: Path, content: State) -> Path | None:
    """None for a checkpoint that names no code."""
    if not named_code(content.get("config") or {}):
        return None
    arrays: State = {}
    recipe = pack([content.get(key) for key in RECIPE], "", arrays)
    facts = [str(folder.resolve()), recipe, [a.tolist() for a in arrays.values()]]
    text = json.dumps([*facts, sorted(set(map(_origin, _places(recipe))))], sort_keys=True)
    return _notes_folder() / hashlib.sha256(text.encode()).hexdigest()


def _notes_folder() -> Path:
    chosen = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (chosen if chosen.is_absolute() else Path.home() / ".local/state") / "brisk-ppo/trained"


def _places(value: object) -> list[str]:
    """The files and modules named anywhere in plain data, since an argument may name code too."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [place for part in parts for place in _places(part)]
    place = split_name(value)[0] if isinstance(value, str) else ""
    return [place] if place else []


def _origin(place: str) -> str:
    """Where it would be imported from: in another directory its name may be a stranger's."""
    if place.endswith(".py"):
        return os.path.realpath(expand_path(place))
    package = place.partition(".")[0]  # looking for an inner module would import this one
    with contextlib.suppress(ValueError):
        spec = importlib.util.find_spec(package)
        if spec := spec or importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]):
            places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
            return os.pathsep.join(sorted(set(map(os.path.realpath, places))))
    return ""
