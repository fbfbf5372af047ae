"""Remake the shipped trees: `make_trees.py DARKNET_DATA [OUT]`.

DARKNET_DATA is Darknet's data directory, for the wnids in 9k.labels and imagenet.labels.list.
The tree `base` has its own script, make_base_tree.py.
"""

import sys
from pathlib import Path

from yolo9000.files import read_numbered_lines
from yolo9000.wordtree import WordTree

TREES = Path(__file__).parents[1] / "data" / "wordtree"


def main(darknet: Path, out: Path = TREES) -> None:
    def read_lines(path: Path) -> list[str]:
        return [line for _, line in read_numbered_lines(path)]

    words = {name: read_lines(TREES / "words" / f"{name}.txt") for name in ("blood", "voc", "coco")}
    words["imagenet1k"] = read_lines(darknet / "imagenet.labels.list")[:1000]
    words["9k"] = read_lines(darknet / "9k.labels") + words["coco"]
    for name, tree_words in words.items():
        WordTree.from_wordnet(tree_words).save(out / f"{name}.tree")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
