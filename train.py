"""The same as `ppo train`. See `python train.py --help`."""

import sys

from ppo.cli.main import main

if __name__ == "__main__":
    sys.exit(main("train"))
