"""Copy a dataset into a new directory, with its labels in another layout."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from yolo9000.cli.arguments import add_read_arguments, add_selection
from yolo9000.data.formats import LAYOUTS
from yolo9000.output_paths import check_destinations

NEEDS_BACKEND = False


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SET", help="a dataset with boxes")
    add("out", type=Path, metavar="DIR", help="a new or empty directory")
    add("--to", type=str.lower, choices=LAYOUTS, required=True, help="the layout to write")
    add("--tree", metavar="NAME_OR_FILE", help="the class hierarchy, for --classes and --under")
    add_read_arguments(parser)
    add_selection(parser)


def run(source: str, out: Path, to: str, tree: str | None = None, **options: Any) -> None:
    from yolo9000.data.dataset import Dataset
    from yolo9000.wordtree import WordTree

    check_destinations(new_directories=[out])
    reading = {key: options.pop(key) for key in options.keys() & {"layout", "box_frame"}}
    hierarchy = WordTree.load(tree) if tree else None
    dataset = Dataset.load(source, **reading).select(tree=hierarchy, **options)
    for note in (*dataset.notes, *dataset.save(out, to)):
        print(f"Note: {note}")
    print(f"Wrote {sum(map(len, dataset.splits.values()))} images and their labels to {out}")
