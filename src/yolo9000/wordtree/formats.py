"""Reading and writing trees: the indented tree file, Darknet's files, and Open Images' hierarchy.

Taxonomy tables are read in `taxonomy`.
"""

import json
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from yolo9000.csv_files import TABLE_SUFFIXES, read_table
from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike, read_names, read_numbered_lines, read_text
from yolo9000.wordtree.nodes import (
    MAX_DEPTH,
    TOP,
    Node,
    format_node,
    normalise_label,
    parse_node,
    sort_preorder,
)
from yolo9000.wordtree.taxonomy import read_taxonomy
from yolo9000.wordtree.taxonomy.table import has_taxonomy_headings

_INDENT_CHARACTERS = " \u00a0\u2502\u251c\u2514\u2500"  # with the branch lines of `tree show`
_DARKNET_LINE = re.compile(r"\s*([^\s,;]+)[\s,;]+(-?\d{1,9})")
# A line that only Darknet's format has: a wnid and a number, or any label and the parent -1.
_DARKNET_SIGNATURE = re.compile(r"\s*(n\d{8}[\s,;]+-?\d+|[^\s,;]+[\s,;]+-1)")

_Lines = list[tuple[int, str]]  # with their line numbers
_Children = Mapping[int, list[int]]


def read_tree(
    source: PathLike, names: PathLike | None, columns: Sequence[str] = ()
) -> tuple[list[Node], bool]:
    """The nodes of a tree in any format, and whether that format is Darknet's."""
    path, names_file = _find_tree(source), None if names is None else Path(names)
    suffix = path.suffix.lower()
    if columns and suffix in (".json", ".tree"):
        raise InputError(f"{source} is not a table, so it has no columns. Leave out --columns.")
    if suffix == ".json":
        return _read_open_images(path, names_file), False
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is in a spreadsheet format. Save it as CSV, in UTF-8.")
    lines = read_numbered_lines(path)
    if not lines:
        raise InputError(f"{path} has no labels. Write one on each line, under its parent.")
    if columns or (suffix != ".tree" and has_taxonomy_headings(path)):
        return read_taxonomy(path, columns), False
    if any(_DARKNET_SIGNATURE.fullmatch(line) for _, line in lines[:10]):
        return _read_darknet_tree(path, lines, names_file), True
    if suffix in TABLE_SUFFIXES and not _is_nested(lines):
        return read_taxonomy(path), False
    return _read_outline(path, lines), False


def _find_tree(source: PathLike) -> Path:
    """The file at this path, or else the shipped tree with this name."""
    if (path := Path(source).expanduser()).is_file():
        return path
    shipped = list_shipped_trees()
    if str(source).lower() not in shipped:
        raise InputError(
            f"There is no tree file {source}. "
            f"Give a file's path, or one of: {format_list(shipped)}."
        )
    return shipped[str(source).lower()]


def list_shipped_trees() -> dict[str, Path]:
    return _list_shipped("*.tree")


def list_shipped_names() -> dict[str, Path]:
    """The `.names` files of COCO and VOC, which list the classes in Darknet's order."""
    return _list_shipped("*.names")


def _list_shipped(pattern: str) -> dict[str, Path]:
    here = Path(__file__).parent
    in_wheel, in_checkout = here / "shipped", here.parents[2] / "data" / "wordtree"
    directory = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(directory.glob(pattern))}


def _is_nested(lines: _Lines) -> bool:
    """Whether the lines show their levels by indents or arrows, and not in columns."""
    text = "\n".join(line for _, line in lines)
    return ("\n " in text or " > " in text) and not re.search(r"[,;\t]", text)


def _read_outline(path: Path, lines: _Lines) -> list[Node]:
    """The indented tree file, which has one label on each line, indented under its parent."""
    nodes: list[Node] = []
    first_seen: dict[object, int] = {}
    branch: list[tuple[int, int]] = []  # (indent, node), from the top down to the last line
    for number, line in lines:
        line = line.expandtabs(4) if "\t" in line else line
        text = line.lstrip(_INDENT_CHARACTERS)
        indent, closed = len(line) - len(text), None
        while branch and branch[-1][0] >= indent:
            closed = branch.pop()[0]
        node = parse_node(text, branch[-1][1] if branch else TOP)
        # A name may repeat under another parent, or with another id.
        earlier = first_seen.setdefault(node.id or (node.parent, node.name), number)
        problem = None
        if closed not in (None, indent):
            problem = "lines up with no label above it. Fix its indent"
        elif earlier != number:
            problem = f"is already on line {earlier}. Keep one of them"
        elif len(branch) >= MAX_DEPTH:
            problem = f"is more than {MAX_DEPTH} levels deep. Give siblings the same indent"
        elif not node.name or " > " in text:
            problem = "is not one label. Write each on its own line, indented under its parent"
        if problem:
            raise InputError(f"{path}, line {number}: {node.name!r} {problem}.")
        branch.append((indent, len(nodes)))
        nodes.append(node)
    return nodes


def format_outline(nodes: Sequence[Node], children: _Children) -> str:
    """The text of an indented tree file."""

    def format_lines(parent: int, depth: int) -> str:
        return "".join(
            f"{'  ' * depth}{format_node(nodes[node])}\n{format_lines(node, depth + 1)}"
            for node in children.get(parent, ())
        )

    return format_lines(TOP, 0)


def _read_darknet_tree(path: Path, lines: _Lines, names: Path | None) -> list[Node]:
    """Each line has a label and its parent's line, counted from 0. `.names` has the same lines."""
    ids, parents = [], []
    for number, line in lines:
        if not (match := _DARKNET_LINE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: expected `label parent`, not {line[:60]!r}.")
        ids.append(match[1])
        parents.append(int(match[2]))
    for node, parent in enumerate(parents):
        if not TOP <= parent < node:
            raise InputError(
                f"{path}, line {lines[node][0]}: {_describe_parent_error(parents, node)}. "
                "A parent is -1 or an earlier line, counted from 0."
            )
    if names is None and path.with_suffix(".names").is_file():
        names = path.with_suffix(".names")
    shown = read_names(names) if names else ids
    if len(shown) != len(ids):
        hint = "Fix one" if all(shown) else "Blank lines count too: remove them"
        raise InputError(f"{names} has {len(shown)} names, but {path} has {len(ids)}. {hint}.")
    shown = [name or node_id for name, node_id in zip(shown, ids, strict=True)]
    return [
        Node(name, parent, None if name.replace(" ", "_") == node_id else node_id)
        for name, parent, node_id in zip(shown, parents, ids, strict=True)
    ]


def _describe_parent_error(parents: list[int], start: int) -> str:
    node = parents[start]
    if not TOP <= node < len(parents):
        return f"the parent {node} is unknown"
    for _ in parents:
        if node == start:
            return "its parents form a cycle"
        node = parents[node] if 0 <= node < len(parents) else node
    return "its parent comes after it"


def _compute_darknet_order(nodes: Sequence[Node], children: _Children) -> list[int]:
    """An order with siblings next to each other, as Darknet needs. Such an order is kept."""
    if len(list(groupby(node.parent for node in nodes))) == len(children):
        return list(range(len(nodes)))
    order = list(children[TOP])
    for node in order:
        order += children.get(node, [])
    return order


def write_darknet_files(
    path: Path, nodes: Sequence[Node], children: _Children, mapped: Sequence[int]
) -> None:
    """Write the tree file and `.names`, and a `.map` of the `mapped` nodes if there are any."""
    order = _compute_darknet_order(nodes, children)
    line_of = {TOP: TOP} | {node: line for line, node in enumerate(order)}
    listed = [nodes[node] for node in order]
    files = {
        path: [f"{n.id or n.name.replace(' ', '_')} {line_of[n.parent]}" for n in listed],
        path.with_suffix(".names"): [node.name for node in listed],
        path.with_suffix(".map"): [str(line_of[node]) for node in mapped],
    }
    for file, lines in files.items():
        if lines:
            file.write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")


def read_map(path: Path, size: int) -> list[int]:
    """Darknet's `.map` file: the node of each of a dataset's classes, in a tree of this size."""
    lines = read_numbered_lines(path)
    for number, line in lines:
        if not re.fullmatch(r"\s*\d{1,9}", line) or int(line) >= size:
            raise InputError(f"{path}, line {number}: give a tree line from 0 to {size - 1}.")
    return [int(line) for _, line in lines]


def read_class_names(path: Path) -> dict[str, str]:
    """Open Images' class names, by id. A name that repeats is followed by its id."""
    rows = (list(filter(None, row)) for _, row in read_table(path))
    pairs = (row[1::-1] if row[1].startswith("/") else row[:2] for row in rows if len(row) > 1)
    names = {key.lower() if key.startswith("/") else key: name for key, name in pairs}
    counts = Counter(map(normalise_label, names.values()))
    return {
        key: name if counts[normalise_label(name)] == 1 else f"{name} ({key})"
        for key, name in names.items()
    }


@dataclass(frozen=True)
class ClassGraph:
    """Open Images' class hierarchy, in which a class may have several parents.

    Only `Subcategory` entries are read: a `Part` is not a kind of its parent.

    Attributes:
        nodes: The hierarchy as a tree, in which each class keeps only its deepest parent.
        ancestors: For each class name, its ancestors through all of its parents.
    """

    nodes: list[Node]
    ancestors: dict[str, frozenset[str]]

    @property
    def ids(self) -> list[str]:
        return [str(node.id) for node in self.nodes]

    @classmethod
    def read(cls, path: Path, names: Mapping[str, str]) -> "ClassGraph":
        """From the hierarchy's JSON file, and the name of each id."""
        parents: dict[str, list[str]] = {}
        try:
            pending: deque[tuple[Any, list[str]]] = deque()
            pending += [(entry, []) for entry in json.loads(read_text(path))["Subcategory"]]
            while pending:
                entry, parent = pending.popleft()
                label = str(entry["LabelName"])
                parents[label] = parents.get(label, []) + parent
                pending += [(child, [label]) for child in entry.get("Subcategory", ())]
        except (json.JSONDecodeError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path} is not an Open Images hierarchy ({error!r}). "
                "Give JSON of nested LabelName and Subcategory."
            ) from None
        nodes = sort_preorder(
            {key: Node(names.get(key, key), id=key) for key in parents},
            {key: above[-1] if above else None for key, above in parents.items()},
        )
        ancestors = {}
        for key in parents:
            above, level = set[str](), set(parents[key])
            for _ in range(MAX_DEPTH):
                if not level:
                    break
                above |= level
                level = {parent for node in level for parent in parents[node]} - above
            ancestors[names.get(key, key)] = frozenset(
                names.get(ancestor, ancestor) for ancestor in above
            )
        return cls(nodes, ancestors)


def _read_open_images(path: Path, names: Path | None) -> list[Node]:
    names = names or min(path.parent.glob("*class-descriptions*.csv"), default=None)
    return ClassGraph.read(path, read_class_names(names) if names else {}).nodes
