"""Play a saved policy in the environment it was trained in, and store the episodes."""

import os
import time

from ppo.cli.output import reserve_stdout
from ppo.cli.parser import Parser, Picker, add_playing_flags
from ppo.errors import InputError, RunError, notice
from ppo.report.progress import say
from ppo.runs.signals import SignalGuard
from ppo.utils.files import check_writable, expand_path


def make_parser(prog: str) -> Parser:
    parser = Parser(prog, __doc__, "RUN_OR_FILE --out FILE [options]")
    add = parser.add
    add("run")
    add("--out", metavar="FILE", required=True, help="a new file, such as demos.safetensors")
    add("--episodes", metavar="N", help="episodes to record [10]")
    add("--workers", metavar="N", help="processes; one a core if not given, 0 for none")
    add("--quiet")
    add_playing_flags(parser)
    return parser


def main(prog: str, words: list[str]) -> None:
    given = make_parser(prog).read(words)
    print_result = reserve_stdout(given)
    policy = Picker(given)(given.pop("run"))
    out, quiet = expand_path(given.pop("out")), given.pop("quiet", False)
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and is never overwritten. Choose another --out.")
    check_writable(out)

    from ppo.episodes import Episodes, record, save_episodes
    from ppo.report.estimates import mean_estimate

    episodes, began = Episodes(), time.perf_counter()
    with SignalGuard() as guard:
        try:
            with guard.interruptible():
                record(policy, into=episodes, quiet=quiet, **given)
        except (KeyboardInterrupt, RunError) as error:
            if episodes:
                save_episodes(episodes, out)
                notice(f"The {len(episodes):,} episodes that had ended are saved in {out}.")
            if isinstance(error, RunError):
                raise
            guard.exit()
        save_episodes(episodes, out)
    steps, seconds = sum(map(len, episodes)), time.perf_counter() - began
    earned = mean_estimate([float(episode.rews.sum()) for episode in episodes])
    if not quiet:
        size = f"{len(episodes):,} episodes, {steps:,} steps"
        say(f"Wrote {out}: {size}, mean return {earned} (95% interval).")
    if print_result:
        counts = {"episodes": len(episodes), "steps": steps, "seconds": seconds}
        print_result(
            {
                "file": str(out),
                "env": episodes.env,
                **counts,
                "mean": earned.value,
                "interval": earned.interval,
            }
        )
