"""Showing a class tree: as text with branch lines, or as a diagram."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.errors import InputError
from yolo9000.files import make_directory, write_atomically
from yolo9000.output_paths import OutputFileType
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import TOP, format_node

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_DRAWN_LEAVES = 400
ROW_INCHES, LETTER_INCHES = 0.26, 0.085
# Written into a diagram's metadata, so that a later run knows that it may replace the file.
CREATOR = "yolo9000 tree show"
_SIGNATURES = rb"(?s)(\x89PNG|\xff\xd8|<\?xml|%PDF|%!PS).*"
DIAGRAM = OutputFileType("diagram of a tree", _SIGNATURES + CREATOR.encode())


def format_tree(tree: WordTree) -> str:
    """Text with branch lines. It can be read back as a tree file."""

    def format_children(parent: int, margin: str) -> str:
        children = tree.get_child_indices(parent)
        return "".join(
            f"{margin}{'└── ' if last else '├── '}{format_node(tree.nodes[node])}\n"
            + format_children(node, margin + ("    " if last else "│   "))
            for node in children
            for last in [node == children[-1]]
        )

    roots = tree.get_child_indices(TOP)
    return "".join(
        f"{format_node(tree.nodes[root])}\n{format_children(root, '')}" for root in roots
    )


def draw_tree(tree: WordTree, path: Path) -> None:
    """Save a diagram of the tree, in the format that the path's suffix names."""
    if (count := len(tree.leaves())) > MAX_DRAWN_LEAVES:
        raise InputError(
            f"{count} leaves are too many to draw; the limit is {MAX_DRAWN_LEAVES}. "
            "Choose a part of the tree with --under or --depth."
        )
    figure, suffix = _draw_diagram(tree), path.suffix.lower()[1:] or "png"
    metadata: dict[str, Any] = {}
    if suffix in ("png", "svg", "pdf", "eps"):
        metadata = {"metadata": {"Creator": CREATOR}}
    elif suffix in ("jpg", "jpeg"):
        metadata = {"pil_kwargs": {"comment": CREATOR}}
    make_directory(path.parent)
    try:
        with write_atomically(path.resolve()) as temporary_path:
            figure.savefig(temporary_path, format=suffix, dpi=120, **metadata)
    except ValueError as error:
        raise InputError(f"Cannot draw {path}: {error}. End its name in .png or .svg.") from None


def _draw_diagram(tree: WordTree) -> "Figure":
    """The roots are on the left, and each leaf has its own row. Coordinates are in inches."""
    from matplotlib.figure import Figure

    leaves = sorted(
        (n for n in range(len(tree)) if not tree.get_child_indices(n)), key=tree.get_root_path
    )
    y = {leaf: -row * ROW_INCHES for row, leaf in enumerate(leaves)}
    for node in reversed(range(len(tree))):
        if children := tree.get_child_indices(node):
            y[node] = (y[children[0]] + y[children[-1]]) / 2
    left, right = {}, {TOP: -0.4}
    for node, name in enumerate(tree.names):
        left[node] = right[tree.parents[node]] + 0.4
        right[node] = left[node] + LETTER_INCHES * len(name) + 0.1

    figure = Figure((max(right.values()) + 0.4, len(leaves) * ROW_INCHES + 0.2))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-0.2, max(right.values()) + 0.2), ylim=(min(y.values()) - 0.23, 0.23))
    axes.axis("off")
    for node, (name, parent) in enumerate(zip(tree.names, tree.parents, strict=True)):
        face = "#dbe9f6" if tree.get_child_indices(node) else "#e4f3df"
        style = {"boxstyle": "round,pad=0.2", "facecolor": face, "linewidth": 0}
        axes.text(left[node], y[node], name, va="center", size=9, bbox=style, parse_math=False)
        if parent != TOP:
            bend = left[node] - 0.25
            xs = left[parent], bend, bend, left[node]
            ys = y[parent], y[parent], y[node], y[node]
            axes.plot(xs, ys, color="#8a949e", linewidth=0.8)
    return figure
