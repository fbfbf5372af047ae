"""The names of class directories whose images usually show no object."""

from yolo9000.wordtree.nodes import normalise_label

_USUAL_NAMES = {
    *("empty", "empties", "blank", "blanks", "background", "backgrounds", "bg", "negatives"),
    *("none", "nothing", "no animal", "no animals", "no object", "no objects", "false trigger"),
}


def is_background_name(name: str) -> bool:
    return normalise_label(name.replace("-", " ")) in _USUAL_NAMES
