"""`python -m yolo9000` is the `yolo9000` command."""

import sys

from yolo9000.cli import main

if __name__ == "__main__":
    sys.exit(main())
