"""The whole `python train.py --env CartPole-v1` process, against `import torch`.

python -m benchmarks.startup
"""

import os
import subprocess
import tempfile
import time
from statistics import median

from benchmarks.common import ROOT, print_header, print_row, python


def seconds(words: list[str], folder: str) -> float:
    env = os.environ | {"NUMBA_CACHE_DIR": folder}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # pip has compiled torch's modules, but not ours
    began = time.perf_counter()
    subprocess.run(words, cwd=folder, env=env, check=True, capture_output=True)
    return time.perf_counter() - began


def one_round() -> tuple[float, float, float]:
    train = python(ROOT / "train.py", "--env", "CartPole-v1")
    with tempfile.TemporaryDirectory() as folder:  # with an empty compile cache
        cold = seconds(train, folder)
        torch = seconds(python("-c", "import torch"), folder)
        warm = seconds(train, folder)
    return torch, warm, cold - warm


if __name__ == "__main__":
    times = list(map(median, zip(*(one_round() for _ in range(9)), strict=True)))
    print_header("What", "Seconds", "Against the import")
    for name, value in zip(["import torch", "the whole run", "compiling"], times, strict=True):
        print_row(name, f"{value:.1f}", f"{value / times[0]:.1f}x")
