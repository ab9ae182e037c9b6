"""Commands for the user to paste."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from ppo.report.progress import in_notebook
from ppo.runs.ranks import is_launched


def command(name: str, *arguments: object) -> str:
    """A command to paste, in the form in which this one was started."""
    script = Path(sys.argv[0])
    sibling = script.with_name(f"{name}.py") if script.name in ("train.py", "evaluate.py") else None
    is_ours = sibling and sibling.is_file() and (script.parent / "ppo").is_dir()
    words = [_python(), str(sibling)] if is_ours else ["ppo", name]
    if not is_ours and script.name != "ppo" and not shutil.which("ppo"):
        words = [_python(), "-m", "ppo", name]
    words += map(_word, arguments)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _word(argument: object) -> str:
    """A path must not read as a flag, or as someone's home."""
    text = str(argument)
    if not isinstance(argument, Path) or not text.startswith(("-", "~")):
        return text
    return os.path.join(os.curdir, text) if text.startswith("-") else str(argument.absolute())


def _python() -> str:
    """`make train` uses a virtual environment that the user's shell may not have activated."""
    ours, found = Path(sys.executable), shutil.which("python")
    if found and Path(found).parent == ours.parent:
        return "python"
    return str(ours.relative_to(Path.cwd()) if ours.is_relative_to(Path.cwd()) else ours)


def resume_command(folder: Path) -> str:
    if in_notebook():
        return f"ppo.train(env, resume={_word(folder)!r})"
    again = command("train", "--resume", folder)
    return f"{again} (under torchrun, as before)" if is_launched() else again
