"""MegaDetector's three categories for any model's top-level labels, by the tree of `base`."""

from functools import cache

from yolo9000.presets import BASE
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.formats import list_shipped_trees

CATEGORIES = ("animal", "person", "vehicle")


@cache
def find_category(label: str) -> str:
    """A flat model's "fox" is an "animal" too. A label outside `CATEGORIES` is its own."""
    top_label = _find_top_label(label)
    return top_label if top_label in CATEGORIES else label


@cache
def can_move(label: str) -> bool:
    """False only for a known class outside `CATEGORIES`, such as a plant."""
    return _find_top_label(label) in (*CATEGORIES, None)


def _find_top_label(label: str) -> str | None:
    node = (tree := _load_base_tree()).find(label)
    return None if node is None else tree.labels[tree.roots[node]]


@cache
def _load_base_tree() -> WordTree:
    return WordTree.load(list_shipped_trees()[BASE])
