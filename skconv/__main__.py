"""``python -m skconv`` is the ``skconv`` command."""

import sys

from skconv.cli import main

if __name__ == "__main__":
    sys.exit(main())
