"""`python -m rlfuse`."""

import sys

from rlfuse.cli import main

if __name__ == "__main__":
    sys.exit(main())
