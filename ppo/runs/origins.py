"""Where a run's code comes from: the user's files, their git commit, and the libraries."""

import functools
import importlib.machinery
import inspect
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

from ppo.config.settings import Config
from ppo.interfaces import UserCode
from ppo.utils.files import expand_path
from ppo.utils.importing import split_name

PACKAGE = Path(__file__).resolve().parents[1]
CODE_SETTINGS = "env", "eval_env", "wrapper", "policy", "encoder", "learner", "callback", "reward"
# Reading each one's metadata would take a hundred times as long as reading its folder's name.
INSTALLED = re.compile(r"([\w.]+)-([^-]+)(-py.*)?\.(dist|egg)-info")
GIT_SECONDS = 5


def users_files(config: Config) -> list[Path]:
    """Those that define what the settings name. A library's are known by its version."""
    named = [config[name] for name in CODE_SETTINGS] + [config.policy_kwargs.get("encoder")]
    files = dict.fromkeys(Path(file).resolve() for code in named for file in _files(code) if file)
    return [file for file in files if file.suffix == ".py" and file.is_file() and _is_users(file)]


def _files(code: UserCode) -> Iterator[str | Path | None]:
    if isinstance(code, tuple | list):
        yield from (file for one in code for file in _files(one))
    elif isinstance(code, str):
        place, name = split_name(code)
        yield expand_path(place) if place.endswith(".py") else _module_file(place)
        yield from _files(gym.registry.get(name))
    elif isinstance(code, gym.envs.registration.EnvSpec):
        yield from _files(code.entry_point)
    elif isinstance(code, functools.partial):
        yield from _files(code.func)
    elif code is not None:
        is_definition = inspect.isroutine(code) or inspect.isclass(code)
        yield _module_file((code if is_definition else type(code)).__module__ or "")
        if isinstance(code, gym.Wrapper | gym.vector.VectorWrapper):
            yield from _files(code.env)
        elif isinstance(code, gym.vector.SyncVectorEnv):
            yield from _files(code.envs[0])


def _module_file(name: str) -> str | None:
    """Without importing one that so far only workers have."""
    if name in sys.modules or not name:
        return getattr(sys.modules.get(name), "__file__", None)
    spec, folders = None, None
    for part in name.split("."):
        if not (spec := importlib.machinery.PathFinder.find_spec(part, folders)):
            return None
        folders = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None


def _is_users(file: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & {*file.parts}
    return not (is_installed or {PACKAGE, Path(os.__file__).resolve().parent} & {*file.parents})


def git_state(folder: Path) -> tuple[str, bool] | None:
    """The commit, and whether tracked files differ from it. Remotes may hold keys: none is read."""
    if not any((one / ".git").exists() for one in (folder, *folder.parents)):
        return None
    words = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    try:
        status = subprocess.run(words, cwd=folder, capture_output=True, timeout=GIT_SECONDS).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    commit = re.search(rb"^# branch\.oid (\w+)$", status, re.MULTILINE)
    return commit and (commit[1].decode(), bool(re.search(rb"^[^#\n]", status, re.MULTILINE)))


@functools.cache
def versions() -> dict[str, str]:
    """Of all that is installed, since only the workers know what an environment imports."""
    found = {}
    for folder in reversed(sys.path):
        for path in Path(folder).glob("*-info"):
            if named := INSTALLED.fullmatch(path.name):
                found[re.sub(r"[_.]+", "-", named[1]).lower()] = named[2]
    ours = {"python": platform.python_version(), "brisk-ppo": sys.modules["ppo"].__version__}
    if (PACKAGE.parent / ".git").exists() and (state := git_state(PACKAGE)):
        ours["brisk-ppo commit"] = state[0] + "-dirty" * state[1]
    return ours | {name: found[name] for name in sorted(found) if name not in ours}
