"""`python -m yolo9000.train` is `yolo9000 train`."""

import sys

from yolo9000.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
