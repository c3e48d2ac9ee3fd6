"""The entry point of `python -m train` and `torchrun -m train`."""

import sys

from train.cli import main

sys.exit(main())
