"""Run a command, and turn its outcome into an exit status."""

import contextlib
import gc
import importlib
import io
import os
import sys
from pathlib import Path

from ppo import __version__
from ppo.cli.output import explain
from ppo.errors import InputError, notice, suggest
from ppo.runs.signals import SignalGuard
from ppo.utils.child import hold_modules

COMMANDS = {
    "train": "train a policy",
    "evaluate": "score a saved policy, watch it, or record a video",
    "record": "store a policy's episodes in a file",
    "plan": "learn a model of the environment, and plan in it",
    "compare": "compare runs in a table: their scores, and all that differs",
    "plot": "compare runs in a picture",
    "tune": "search for good settings",
    "export": "write a policy as an ONNX model",
    "card": "write a folder for the Hugging Face Hub",
}
USAGE = "usage: ppo COMMAND [options]\n\n" + "".join(
    f"  {name:10}{text}\n" for name, text in COMMANDS.items()
)


def main(command: str | None = None) -> int:
    """`train.py` and `evaluate.py` name their command. For `ppo` it is the first argument."""
    SignalGuard.owns_process = True
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python does for standard error
    words, sys.argv[1:] = sys.argv[1:], []  # an environment's code may parse what is left
    try:
        _dispatch(command, words)
    except Exception as error:
        if not (text := explain(error, command or "".join(words[:1]))):
            raise
        notice(text if text.startswith("Traceback") else f"error: {text}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        _prepare_to_exit()
    return 0


def _dispatch(command: str | None, words: list[str]) -> None:
    prog = Path(sys.argv[0]).name
    if command is None:
        if not words or words[0] in ("-h", "--help", "help"):
            print(f"{USAGE}\nEach command has its own --help.")
            return
        if words[0] == "--version":
            print(f"brisk-ppo {__version__}")
            return
        command, *words = words
        prog = f"ppo {command}"
        if command not in COMMANDS:
            nearest = suggest(command, COMMANDS)
            raise InputError(f"there is no command {command!r}.{nearest}\n{USAGE}")
    importlib.import_module(f"ppo.cli.{command}").main(prog, words)


def _prepare_to_exit() -> None:
    # Collecting the objects of torch and numba would add most of a second to every command.
    gc.freeze()
    hold_modules()
    try:
        print(end="", flush=True)
    except OSError:  # a closed pipe, which Python would report once more on exit
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
