"""The lines that open and close a run, and the commands that they offer."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ppo.report.progress import duration, in_notebook, score
from ppo.runs.ranks import is_launched
from ppo.storage.trust import named_code
from ppo.utils.importing import PLACEHOLDER, name_of

if TYPE_CHECKING:
    from ppo.runs.run import Run

ENDINGS = {
    "finished": "Finished",
    "paused": "Paused",
    "reached": "Reached the return asked for",
    "stopped": "Stopped by the callback",
}


def command(name: str, *arguments: object) -> str:
    """A command to paste, in the form in which this one was started."""
    script = Path(sys.argv[0])
    sibling = script.with_name(f"{name}.py") if script.name in ("train.py", "evaluate.py") else None
    is_ours = sibling and sibling.is_file() and (script.parent / "ppo").is_dir()
    words = [_python(), str(sibling)] if is_ours else ["ppo", name]
    if not is_ours and script.name != "ppo" and not shutil.which("ppo"):
        words = [_python(), "-m", "ppo", name]
    words += map(str, arguments)
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _python() -> str:
    """`make train` uses a virtual environment that the user's shell may not have activated."""
    ours, found = Path(sys.executable), shutil.which("python")
    if found and Path(found).parent == ours.parent:
        return "python"
    return str(ours.relative_to(Path.cwd()) if ours.is_relative_to(Path.cwd()) else ours)


def resume_command(folder: Path) -> str:
    if in_notebook():
        return f"ppo.train(env, resume={str(folder)!r})"
    again = command("train", "--resume", folder)
    return f"{again} (under torchrun, as before)" if is_launched() else again


def opening(run: "Run") -> str:
    verb = f"Resuming from step {run.steps:,} to" if run.steps else "Training for"
    workers = {0: "no workers", 1: "1 worker"}.get(run.workers, f"{run.workers} workers")
    copies = "1 copy" if run.envs.num_envs == 1 else f"{run.envs.num_envs} copies"
    ranks = f"{run._team.size} ranks, each with " if run._team.size > 1 else ""
    where = "in a model of" if run.config.offline else "on"
    return (
        f"{verb} {run.total_steps:,} steps {where} {name_of(run.config.subject)}: {ranks}{copies}, "
        f"{workers}, {run.engine} engine, seed {run.config.seed}."
    )


def summary(run: "Run") -> str:
    speed = f" ({run.steps / run.seconds:,.0f} steps/s)" if run.seconds else ""
    lines = [f"{ENDINGS[run.status]}: {run.steps:,} steps in {duration(run.seconds)}{speed}."]
    if run.eval_return is not None:
        count = run.config.eval_episodes
        episodes = f"{count} fresh episode{'s' * (count > 1)}"
        lines.append(f"Mean return over {episodes}: {score(run.eval_return)}")
    lines += [f"Advice:  {advice}" for advice in run.advice]
    lines.append(f"Saved in {run.dir}")
    if run.status in ("paused", "stopped"):
        lines.append(f"Resume:  {resume_command(run.dir)}")
    settings, draws = run.policy._run_settings, _may_draw(run)
    verb = "Watch" if draws else "Score"
    if PLACEHOLDER in repr(settings):
        lines.append(f"{verb}:   ppo.evaluate(run.policy, env{', render=True' * draws})")
    elif run.config.env is not None:
        trust = ["--trust"] if named_code(settings) else []
        lines.append(f"{verb}:   {command('evaluate', run.dir, *['--render'] * draws, *trust)}")
    return "\n".join(lines)


def _may_draw(run: "Run") -> bool:
    if run.config.backend != "subprocess" or run.config.offline:  # these know no render modes
        return True
    return bool(run.envs._stepper.description.metadata.get("render_modes"))
