"""Score a saved policy in the environment it was trained in. With no arguments, show the newest run
in a window, if there is a display.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from ppo.cli.output import interruptible, reserve_stdout
from ppo.cli.parser import Parser, add_playing_flags, chosen_checkpoint, chosen_policy
from ppo.errors import InputError
from ppo.report.metrics import one_line
from ppo.report.progress import say, score
from ppo.runs.commands import command
from ppo.storage.locations import RUNS, newest_run

if TYPE_CHECKING:
    from ppo.evaluation.scores import Evaluation

SAMPLE_POLICY = Path(__file__).parents[2] / RUNS / "cartpole.safetensors"


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "[RUN_OR_FILE] [options]")
    add = parser.add
    add("run", nargs="?", help="a run's folder or a checkpoint [the newest]")
    add("--episodes", metavar="N", help="episodes to play [10; 3 in a window; 1 in a video]")
    add("--render", action="store_true", help="show it in a window")
    add("--video", metavar="FILE", help="record a .gif or .mp4, which needs no display")
    add("--opponent", metavar="RUN", help="in a game of two sides: random, or another run")
    add_playing_flags(parser)
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)
    source = given["run"] = given.get("run") or _default_source()
    path = chosen_checkpoint(given)

    from ppo.evaluation.scores import evaluate
    from ppo.evaluation.screen import has_display

    say(f"Evaluating {path}")
    given.setdefault("episodes", 1 if "video" in given else 3 if "render" in given else 10)
    with interruptible():
        shown = _shown(path) if not words and has_display() else None
        result = shown or evaluate(chosen_policy(path, given), **given)
    if print_result:
        names: tuple[str, ...] = "env", "mean", "std", "returns", "lengths", "capped", "infos"
        names += ("wins", "draws", "losses") * ("opponent" in given)
        print_result({name: getattr(result, name) for name in names})
    else:
        say(_report(result))
    if "video" in given:
        say(f"Wrote {given['video']}")
    elif not words and not has_display():
        example = command("evaluate", source, "--video", "policy.gif")
        say(f"There is no display. For a video: {example}")


def _shown(path: Path) -> "Evaluation | None":
    from ppo.evaluation.scores import evaluate
    from ppo.evaluation.screen import NothingToShowError

    try:
        return evaluate(path, episodes=3, render=True)
    except NothingToShowError as error:
        say(f"note: {error}")
        return None


def _default_source() -> Path:
    if run := newest_run():
        return run
    if SAMPLE_POLICY.is_file():
        return SAMPLE_POLICY
    example = command("train", "--env", "CartPole-v1")
    raise InputError(f"there is no run under {RUNS}/. Name one, or train one: {example}")


def _report(result: "Evaluation") -> str:
    count = len(result.returns)
    if not count:
        return "The window was closed before an episode ended."
    lines = [
        f"{result.env}: mean return {score(result.mean)}, std {score(result.std)}, over "
        f"{count} episode{'s' * (count > 1)} of mean length {score(sum(result.lengths) / count)}",
        "Returns: " + "  ".join(map(score, result.returns[:20])) + "  ..." * (count > 20),
    ]
    if result.wins is not None:
        lines.append(f"wins: {result.wins}, draws: {result.draws}, losses: {result.losses}")
    lines += [f"{one_line(key)}: {score(value)}" for key, value in result.infos.items()]
    return "\n".join(lines)
