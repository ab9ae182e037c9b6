"""Time and peak memory: python -m benchmarks.growth steps|frames

steps: a run, and one of ten times the steps.
frames: Pong with rollouts of growing size, against the bytes of their raw frames.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.common import ROOT, print_header, print_row, python

FRAME_BYTES = 4 * 84 * 84


def measure(*flags: object) -> tuple[float, float]:
    """Seconds of training, and the peak of the resident megabytes of all its processes."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = "--seed", 0, "--eval-episodes", 0, "--json", "--out", folder
        words = python(ROOT / "train.py", *fixed, *flags)
        process = psutil.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children()]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
        return json.loads(process.stdout.read())["seconds"], peak / 1e6


def by_steps() -> None:
    print_header("Environment", "Steps", "Seconds", "Peak MB")
    for env, steps in [("CartPole-v1", 204_800), ("Hopper-v5", 51_200)]:
        for total in (steps, 10 * steps):
            seconds, peak = measure("--env", env, "--steps", total)
            print_row(env, f"{total:,}", f"{seconds:.1f}", f"{peak:.0f}")


def by_frames() -> None:
    """The baseline is the same run with a rollout of one minibatch, less that rollout's frames."""

    def peak_and_frames(length: int) -> tuple[float, float]:
        shape = "--num-envs", 8, "--rollout-length", length
        flags = *shape, "--steps", 2 * 8 * length, "--epochs", 1
        return measure("--env", "ALE/Pong-v5", *flags)[1], 8 * length * FRAME_BYTES / 1e6

    peak, frames = peak_and_frames(32)
    baseline = peak - frames
    print_header("Rollout", "Frames MB", "Baseline MB", "Peak MB", "Above the baseline")
    for length in (128, 1024):
        peak, frames = peak_and_frames(length)
        share = f"{(peak - baseline) / frames:.2f}x the frames"
        print_row(f"8 x {length}", f"{frames:.0f}", f"{baseline:.0f}", f"{peak:.0f}", share)


if __name__ == "__main__":
    {"steps": by_steps, "frames": by_frames}[sys.argv[1]]()
