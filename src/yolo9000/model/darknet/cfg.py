"""Parsing a `.cfg` file, and reading the anchors and the label files that it refers to.

Parsing is strict: an option that could change the result is either supported or rejected.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from yolo9000.data.grid import Scale
from yolo9000.data.images import Size
from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike, read_names, read_numbered_lines, read_text
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.formats import list_shipped_names
from yolo9000.wordtree.nodes import normalise_label

_ALIASES = {
    "network": "net",
    "conv": "convolutional",
    "max": "maxpool",
    "avg": "avgpool",
    "soft": "softmax",
}
# Options that only Darknet's own training reads.
_TRAINING_ONLY = frozenset(
    """absolute beta_nms bias_match burnin_update class_scale cls_normalizer coord_scale
    counters_per_class delta_normalizer dont_update dropblock dropblock_size_abs
    dropblock_size_rel focal_loss ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind
    jitter label_smooth_eps learning_rate mask_scale max max_delta nms_kind noobject_scale
    obj_normalizer object_scale objectness_smooth onlyforward random rescore resize stopbackward
    thresh train_only_bn truth_thresh""".split()  # noqa: SIM905
)
# Options that are not implemented, each with the one value at which it has no effect.
_NEUTRAL = {
    **dict.fromkeys(["dilation", "scale", "temperature", "alpha", "beta", "groups"], 1),
    **dict.fromkeys(["antialiasing", "binary", "xnor", "flipped", "maxpool_depth", "reverse"], 0),
    **dict.fromkeys(["new_coords", "background", "log", "sqrt", "flatten", "extra", "spatial"], 0),
    **dict.fromkeys(["dontload", "dontloadscales", "classfix"], 0),
    "coords": 4,
}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
MAX_VALUE = 2**24
MAX_SECTIONS = 2000


@dataclass
class Section:
    """A `[kind]` section. It records which options are read, so that the rest can be rejected.

    Attributes:
        options: The line number and the value of each option.
    """

    kind: str
    path: Path
    line: int
    options: dict[str, tuple[int, str]] = field(default_factory=dict)
    _read: set[str] = field(default_factory=set)

    def make_error(self, problem: str, key: str | None = None) -> InputError:
        """An error that names the file, the line, and this section or one of its options."""
        line, value = self.options.get(key or "", (self.line, ""))
        subject = (
            f"{key}={value[:40]} in [{self.kind}]" if key in self.options else f"[{self.kind}]"
        )
        return InputError(f"{self.path}, line {line}: {subject} {problem}.")

    def get_text(self, key: str, default: str = "") -> str:
        self._read.add(key)
        return self.options[key][1] if key in self.options else default

    def get_numbers(self, key: str, default: str = "") -> list[float]:
        matches = [_NUMBER.match(item) for item in self.get_text(key, default).split(",") if item]
        values = [float(match[0]) if match else math.inf for match in matches]
        if not values or max(map(abs, values)) > MAX_VALUE:
            raise self.make_error(f"needs a number for {key}. Add or fix it", key)
        return values

    def get_integer(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = int(self.get_numbers(key, "" if default is None else str(default))[0])
        if value < minimum:
            raise self.make_error(f"must be at least {minimum}", key)
        return value

    def reject_unread_options(self) -> None:
        """Raise an error for any option that was not read and could change the result."""
        for key in sorted(self.options.keys() - self._read - _TRAINING_ONLY):
            if key not in _NEUTRAL or self.get_numbers(key) != [_NEUTRAL[key]]:
                raise self.make_error("is not supported, and may change the result", key)


def read_cfg(path: Path) -> list[Section]:
    """The sections, `[net]` first. As in Darknet, the first of a repeated option wins."""
    sections: list[Section] = []
    for number, line in read_numbered_lines(path):
        text = "".join(line.partition("#")[0].split())
        key, equals, value = text.partition("=")
        if text.startswith("[") and text.endswith("]"):
            kind = text[1:-1].lower()
            sections.append(Section(_ALIASES.get(kind, kind), path, number))
        elif equals and sections:
            sections[-1].options.setdefault(key.lower(), (number, value))
        elif not text.startswith(";"):
            raise InputError(
                f"{path}, line {number}: expected [section] or key=value, not {text[:40]!r}."
            )
    if not 2 <= len(sections) <= MAX_SECTIONS or sections[0].kind != "net":
        raise InputError(f"{path} is not a Darknet cfg: [net], then 1 to {MAX_SECTIONS} layers.")
    return sections


def read_scale(head: Section, cells: Size, size: Size, custom_anchors: list[float] | None) -> Scale:
    """The stride and anchors of a head that has so many cells at this input size."""
    stride = size[0] // cells[0]
    if (cells[0] * stride, cells[1] * stride) != size:
        raise head.make_error(
            f"has {cells} cells for {size} pixels. Make both sides multiples of 32"
        )
    count, given = head.get_integer("num", 1), head.get_text("anchors")
    values = custom_anchors or (head.get_numbers("anchors") if given else [0.5] * 2 * count)
    if len(values) < 2 * count or (custom_anchors and len(values) > 2 * count) or min(values) <= 0:
        raise head.make_error(
            f"needs {count} anchors of two sizes above 0, not {len(values)} numbers", "num"
        )
    anchors = np.reshape(values[: 2 * count], (-1, 2))
    if head.kind == "region":
        anchors = anchors * stride  # given in cells
    elif head.get_text("mask"):
        mask = [int(index) for index in head.get_numbers("mask")]
        if not all(0 <= index < count for index in mask):
            raise head.make_error(f"must pick from the {count} anchors", "mask")
        anchors = anchors[mask]
    if (centre_range := head.get_numbers("scale_x_y", "1")[0]) <= 0:
        raise head.make_error("must be above 0", "scale_x_y")
    return Scale(stride, tuple(map(tuple, anchors.tolist())), centre_range)


def read_anchors(path: Path) -> list[float]:
    """The numbers in an anchors file, which may start with `anchors =`."""
    words = re.split(r"[\s,;]+", read_text(path).rpartition("=")[2].strip(" \n,;"))
    try:
        return [float(word) for word in words]
    except ValueError:
        raise InputError(f"{path} must hold just numbers, like `10,13, 16,30`.") from None


def read_labels(
    head: Section, count: int, weights: Path, names: PathLike | None, class_map: PathLike | None
) -> tuple[WordTree, tuple[int, ...] | None]:
    """A head's tree of `count` labels, and the nodes that had boxes according to its map file."""
    if not head.get_text("tree"):
        if class_map:
            raise InputError(f"{head.path} has no tree for the map {class_map}. Leave the map out.")
        beside = (path.with_suffix(".names") for path in (weights, head.path))
        names = names or next(filter(Path.is_file, beside), None)
        labels = _read_names(names, count) if names else list(map(str, range(count)))
        return WordTree(labels, [-1] * count, aliases=_find_aliases(labels)), None

    path = _find_file(head, "tree")
    if path is None:
        raise head.make_error("was not found. Put that file beside the cfg", "tree")
    tree = WordTree.load(path, None if class_map else names)
    if len(tree) != count:
        raise head.make_error(f"has {len(tree)} nodes, but the network has {count} classes", "tree")
    map_path = class_map or _find_file(head, "map")
    mapped = list(map(tree.index, tree.read_map(map_path))) if map_path else []
    if class_map and names:
        tree = _rename_nodes(tree, dict(zip(mapped, _read_names(names, len(mapped)), strict=True)))
    return tree, tuple(mapped) or None


def _find_file(head: Section, key: str) -> Path | None:
    """The file that an option names. Darknet is usually run from the directory above the cfg."""
    given, directory = Path(head.get_text(key).replace("\\", "/")), head.path.parent
    candidates = (
        directory / given.name,
        directory / given,
        directory.absolute().parent / given,
        given,
    )
    return next(filter(Path.is_file, candidates), None)


def _read_names(source: PathLike, count: int) -> list[str]:
    shipped = list_shipped_names()
    path = Path(source) if Path(source).exists() else shipped.get(str(source).lower())
    if path is None:
        raise InputError(
            f"There is no names file {source}. Give one, or one of: {format_list(shipped)}."
        )
    names = read_names(path)
    # Darknet's ImageNet classifiers use only the first lines of its longer lists of names.
    if len(names) < count or (len(names) > count and path.suffix != ".list"):
        hint = "Give the right file" if all(names) else "Blank lines count too: remove them"
        raise InputError(f"{path} has {len(names)} names for {count} classes. {hint}.")
    return [name or str(number) for number, name in enumerate(names[:count])]


def _find_aliases(labels: list[str]) -> list[list[str]]:
    """The aliases of each label, since Darknet has "motorbike" where COCO has "motorcycle"."""
    known, taken = WordTree.load("coco"), set(map(normalise_label, labels))
    nodes = [None if (node := known.find(label)) is None else known.nodes[node] for label in labels]
    return [
        [n for n in (node.name, *node.aliases) if normalise_label(n) not in taken] if node else []
        for node in nodes
    ]


def _rename_nodes(tree: WordTree, new_names: dict[int, str]) -> WordTree:
    """Give the mapped nodes a dataset's names. Other nodes of those names get their id added."""
    others = dict(zip(new_names, _find_aliases(list(new_names.values())), strict=True))
    taken = {normalise_label(n) for node, name in new_names.items() for n in (name, *others[node])}
    names = [
        new_names.get(node)
        or (f"{name} ({tree.ids[node]})" if normalise_label(name) in taken else name)
        for node, name in enumerate(tree.names)
    ]
    aliases = [others.get(node, []) for node in range(len(tree))]
    return tree.replace_fields(names=names, aliases=aliases)
