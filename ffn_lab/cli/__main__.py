"""`python -m ffn_lab.cli`."""

import sys

from ffn_lab.cli import main

if __name__ == "__main__":
    sys.exit(main())
