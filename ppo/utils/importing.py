"""From a name such as `package.module:Class` or `folder/file.py:Class` to the object, and back."""

import contextlib
import gc
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo.errors import InputError, suggest, user_code
from ppo.utils.files import expand_path

# Stands, in a saved config, for an object that only the user's program can supply again.
PLACEHOLDER = "<python "
RELATIVE_IMPORT = re.compile(rb"^\s*from\s*\.[\w.]*\s+import\b", re.MULTILINE)

# One of PettingZoo's own environments, by its module or by its id.
GAME = re.compile(
    r"(?:(?:pettingzoo\.\w+|mpe2)\.|(?:atari|butterfly|classic|mpe2?|sisl)/)"
    r"(\w+)[-_](v\d+)(?::(?:raw_|parallel_)?env)?"
)


def split_name(name: str) -> tuple[str, str]:
    """(module or file, attribute). The first is empty for a name with no colon."""
    # A drive letter has a colon too, and so may a wrapper's arguments.
    match = re.match(r"((?:[A-Za-z]:[\\/])?[^:]*\.py|[\w./\\-]+):(?![\\])(.*)", name, re.DOTALL)
    return (match[1], match[2]) if match else ("", name)


def absolute_name(name: str) -> str:
    """The same name, in a form that holds from any working directory."""
    place, attribute = split_name(name)
    if not place.endswith(".py"):
        return name
    return f"{expand_path(place).resolve()}:{attribute}"


def name_of(thing: object) -> str:
    """A name by which another process can import `thing`, or else a placeholder."""
    if isinstance(thing, str):
        return absolute_name(thing)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    name = getattr(thing, "__qualname__", type(thing).__name__)
    if not module or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return f"{PLACEHOLDER}{name}>"
    for home in ("ppo", "ppo.nn") if module.__name__.startswith("ppo.") else ():
        if getattr(sys.modules.get(home), name, None) is thing:
            return f"{home}:{name}"  # its public name, which outlasts a move of its file
    if module.__package__ or not getattr(module, "__file__", None):
        return f"{module.__name__}:{name}"
    return absolute_name(f"{module.__file__}:{name}")


def import_place(place: str) -> ModuleType:
    """Import a module by its dotted name or its path.

    One that parses the command line finds it empty, as it does in a worker: the flags are not its.
    """
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with user_code(f"importing {place}"):
            return _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    except SystemExit as error:
        raise exit_on_import(place, error) from None
    finally:
        sys.argv = arguments


def exit_on_import(place: str, error: SystemExit) -> InputError:
    return InputError(
        f"importing {place} called sys.exit({error.code!r}). It is given no command line.\n"
        'Move the code that runs it as a script under `if __name__ == "__main__":`.'
    )


def import_object(name: str) -> Any:
    place, attribute = split_name(name)
    if not place:
        raise InputError(f"{name!r} should look like module:Class or path/file.py:Class.")
    module = import_place(place)
    if not hasattr(module, attribute):
        raise InputError(f"{place} has no {attribute!r}.{suggest(attribute, vars(module))}")
    return getattr(module, attribute)


def accepts(function: Callable[..., object], keyword: str) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled code may have no signature
        return True
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _import_module(name: str) -> ModuleType:
    # An installed command, unlike `python script.py`, doesn't look in the working directory.
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise InputError(
            f"there is no module {name!r}. To name a file, write path/file.py:Class."
        ) from None


def _import_file(path: Path) -> ModuleType:
    path = expand_path(path).resolve()
    if not path.is_file():
        neighbors = (file.name for file in path.parent.glob("*.py"))
        raise InputError(f"there is no file {path}.{suggest(path.name, neighbors)}")
    root = _package_root(path)
    # For its imports of `sibling`, of `package.sibling`, and of `folder.sibling` from here.
    for folder in (path.parent, *([root.parent] if _is_package(root) else []), Path.cwd()):
        _add_to_path(folder)
    importlib.invalidate_caches()
    if not RELATIVE_IMPORT.search(path.read_bytes()):
        return _import_at(path.stem, path)
    inner = path.relative_to(root).with_suffix("").parts
    package = _import_at(root.name, root).__name__
    return importlib.import_module(".".join([package, *inner]).removesuffix(".__init__"))


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _package_root(path: Path) -> Path:
    """The outermost package around a file, or else its folder."""
    root = path.parent
    while root != root.parent and _is_package(root) and _is_package(root.parent):
        root = root.parent
    return root


def _import_at(name: str, path: Path) -> ModuleType:
    """Import a file or a folder, under its own name unless that means another module."""
    file = path / "__init__.py" if path.is_dir() else path
    if name.isidentifier() and _origin(name) == file:
        return importlib.import_module(name)
    name = "user_file_" + hashlib.sha256(bytes(path)).hexdigest()[:12]  # alike in every process
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            if file.exists():  # a folder need have no __init__.py
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _origin(module: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(module)
    except ValueError:  # imported already, with no spec
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _add_to_path(folder: Path) -> None:
    # At the end, so that a neighboring file can't hide a library that is imported later.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def game_name(code: object) -> str | None:
    """`simple_spread_v4` for `mpe2.simple_spread_v4:parallel_env`, whose end they all share."""
    found = GAME.fullmatch(code) if isinstance(code, str) else None
    return found and "_".join(found.groups())


def named_if_game(code: object) -> object:
    """PettingZoo's functions are closures, which know their name only through their module."""
    if str(getattr(code, "__module__", "")).partition(".")[0] in ("pettingzoo", "mpe2"):
        for place in filter(GAME.fullmatch, list(sys.modules)):
            for name in ("env", "raw_env", "parallel_env"):
                if vars(sys.modules[place]).get(name) is code:
                    return f"{place}:{name}"
    return code


def short_name(code: object) -> str:
    """A class has the same one whether it is given by its file, its module, itself or an object."""
    name = game_name(code) or split_name(name_of(code))[1]
    return name.removeprefix(PLACEHOLDER).removesuffix(">").rpartition("<locals>.")[2]


@contextlib.contextmanager
def loading_libraries(for_good: bool = False) -> Iterator[None]:
    """Collecting garbage among their new objects would take a fifth of the time, and free little.

    `for_good` spares later collections all the objects that there are by the end.
    """
    with without_collecting():
        try:
            yield
        finally:
            if for_good:
                gc.freeze()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
