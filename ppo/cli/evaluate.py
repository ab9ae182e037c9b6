"""Score a saved policy in the environment it was trained in. With no arguments, show the newest run
in a window, if there is a display.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser, Picker, add_playing_flags
from ppo.errors import InputError
from ppo.report.metrics import one_line
from ppo.report.progress import mean_with_margin, rate_with_margin, say, score
from ppo.runs.commands import command
from ppo.runs.signals import interruptible
from ppo.storage.locations import RUNS, find_checkpoint, is_set, newest_run
from ppo.utils.files import expand_path

if TYPE_CHECKING:
    from ppo.evaluation.scores import Evaluation

SAMPLE_POLICY = Path(__file__).parents[2] / RUNS / "cartpole.safetensors"


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "[RUN_OR_FILE] [options]")
    add = parser.add
    add("run", nargs="?", help="a run's folder, a set of seeds or a checkpoint [the newest]")
    add("--episodes", metavar="N", help="episodes to play [10; 3 in a window; 1 in a video]")
    add("--render", action="store_true", help="show it in a window")
    add("--video", metavar="FILE", help="record a .gif or .mp4, which needs no display")
    add("--opponent", metavar="RUN", help="in a game of two sides: random, or another run")
    add_playing_flags(parser)
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)
    source = expand_path(given.pop("run", None) or _default_source())
    pick = Picker(given)
    path = source if is_set(source) else find_checkpoint(source, pick.best)

    from ppo.evaluation.scores import evaluate, evaluate_set
    from ppo.evaluation.screen import has_display

    say(f"Evaluating {path}")
    given.setdefault("episodes", 1 if "video" in given else 3 if "render" in given else 10)
    with interruptible():
        if is_set(path):
            result: Evaluation = evaluate_set(path, pick=pick, **given)
        else:
            shown = _shown(path) if not words and has_display() else None
            result = shown or evaluate(pick(path), **given)
    if print_result:
        print_result(_as_json(result))
    else:
        say(_report(result))
    if "video" in given:
        say(f"Wrote {given['video']}{' for each seed, under its name' * is_set(path)}")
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


def _as_json(result: "Evaluation") -> dict[str, object]:
    names = ["env", "mean", "std", "interval", "returns", "lengths", "capped", "infos"]
    names += ["wins", "draws", "losses"] * (result.wins is not None)
    content = {name: getattr(result, name) for name in names}
    if seeds := getattr(result, "seeds", None):
        content["iqm"] = getattr(result, "iqm", None)
        content["runs"] = [{"seed": seed, **_as_json(one)} for seed, one in seeds.items()]
    return content


def _report(result: "Evaluation") -> str:
    if not result.returns:
        return "The window was closed before an episode ended."
    if not (seeds := getattr(result, "seeds", None)):
        returns = "  ".join(map(score, result.returns[:20])) + "  ..." * (len(result.returns) > 20)
        return "\n".join(
            [f"{result.env}: {_summary(result)}", f"Returns: {returns}", *_details(result)]
        )
    from ppo.report.estimates import over_seeds

    lines = []
    for seed, one in seeds.items():
        lines += [f"Seed {seed}: {_summary(one)}", *(f"  {line}" for line in _details(one))]
    means = [one.mean for one in seeds.values()]
    return "\n".join(lines + [over_seeds(means)] * (len(means) > 1))


def _summary(result: "Evaluation") -> str:
    count = len(result.returns)
    return (
        f"mean return {mean_with_margin(result.returns)} (95% interval), std {score(result.std)}, "
        f"over {count} episode{'s' * (count > 1)} of mean length {mean_with_margin(result.lengths)}"
    )


def _details(result: "Evaluation") -> Iterator[str]:
    if result.wins is not None:
        games = len(result.returns)
        counts = f"wins: {result.wins}, draws: {result.draws}, losses: {result.losses}"
        yield f"{counts}; it won {rate_with_margin(result.wins / games, games)}"
    for key, value in result.infos.items():
        values = [info[key] for info in result.last_infos if key in info]
        is_rate = {*values} <= {0, 1} and "success" in key
        shown = rate_with_margin(value, len(values)) if is_rate else mean_with_margin(values)
        yield f"{one_line(key)}: {shown}"
