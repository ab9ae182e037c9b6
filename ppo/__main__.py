import sys

from ppo.cli.main import main

sys.exit(main())
