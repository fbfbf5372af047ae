"""How long help and the tree take, as whole processes."""

from statistics import median

from common import Targets, run_python

targets = Targets()
for name, arguments in {
    "--help": ("-m", "yolo9000", "--help"),
    "train --help": ("-m", "yolo9000.train", "--help"),
    "yolo9000.WordTree": ("-c", "import yolo9000; yolo9000.WordTree"),
}.items():
    targets.check_at_most(
        f"{name}, seconds", median(run_python(*arguments)["wall"] for _ in range(5)), 0.5
    )
targets.exit()
