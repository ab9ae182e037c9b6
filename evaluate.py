"""The same as `ppo evaluate`. See `python evaluate.py --help`."""

import sys

from ppo.cli.main import main

if __name__ == "__main__":
    sys.exit(main("evaluate"))
