"""Build, show and convert class trees."""

from argparse import ArgumentParser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo9000.cli.arguments import add_command, parse_output_path
from yolo9000.errors import InputError
from yolo9000.files import make_directory, read_names, read_numbered_lines
from yolo9000.output_paths import OutputFileType, check_destinations

if TYPE_CHECKING:
    from yolo9000.wordtree import WordTree

NEEDS_BACKEND = False
_TREE_HELP = "a shipped tree's name, a tree file, a taxonomy table, or Open Images' JSON"
_NEW_TREE = OutputFileType("tree", hint="Choose another name, or add --force to replace a tree")
# Any list of words is a valid tree, so --force protects only binary files, JSON and XML.
_FORCED_TREE = OutputFileType("tree", rb"(?!(\xef\xbb\xbf)?\s*[\[{<])[^\0]*\Z")


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    commands = {name: add_command(actions, name, f.__doc__) for name, f in _ACTIONS.items()}

    add = commands["build"].add_argument
    add("words", metavar="WORD", nargs="*", help="`word`, `word = sense` or `word < parent`")
    add("--from", dest="files", action="append", type=Path, metavar="FILE", help="a word per line")
    add("--data", action="append", metavar="SET", help="add this dataset's classes")
    add(
        "--classify",
        action="append",
        metavar="DIRECTORY_OR_CSV",
        help="add the classes of these image-level labels",
    )
    commands["senses"].add_argument("word", metavar="WORD")
    commands["merge"].add_argument("trees", metavar="TREE", nargs="+", help=_TREE_HELP)
    for name in ("build", "merge"):
        commands[name].add_argument(
            "--out", type=parse_output_path, metavar="FILE", help="default: print it"
        )
    for name in ("show", "convert"):
        add = commands[name].add_argument
        add("source", metavar="TREE", help=_TREE_HELP)
        add("--names", type=Path, metavar="FILE", help="names for Darknet's or Open Images' ids")
        add("--columns", metavar="A,B,C", help="a table's levels, from the top down")
        add("--under", metavar="LABEL", help="only this label's subtree")
        add("--depth", type=int, metavar="N", help="only the top N levels")
    commands["show"].add_argument(
        "--picture", type=parse_output_path, metavar="FILE", help="draw a diagram into this file"
    )
    commands["show"].add_argument(
        "--find", metavar="WORD", help="only the labels with this word or id, and their ancestors"
    )
    add = commands["convert"].add_argument
    add("out", type=parse_output_path, metavar="OUT")
    add("--darknet", action="store_true", help="write Darknet's format, with .names beside it")
    add(
        "--map",
        dest="classes",
        type=Path,
        metavar="NAMES",
        help="also write Darknet's .map for these classes",
    )
    for name in ("build", "merge", "convert"):
        commands[name].add_argument("--force", action="store_true", help="replace existing trees")


def run(action: str, force: bool = False, **options: Any) -> None:
    _check_outputs(options, _FORCED_TREE if force else _NEW_TREE)
    _ACTIONS[action](**options)


def _check_outputs(options: dict[str, Any], kind: OutputFileType) -> None:
    from yolo9000.report.tree_view import DIAGRAM

    out = options.get("out")
    files = [(out, kind), (options.get("picture"), DIAGRAM)]
    if out and out.name and options.keys() & {"darknet", "classes"}:
        beside = [".names", ".map"] if "classes" in options else [".names"]
        files += [(out.with_suffix(suffix), kind) for suffix in beside]
    inputs = [options.get(key) for key in ("source", "names", "classes")]
    inputs += [p for key in ("trees", "files", "data", "classify") for p in options.get(key, ())]
    check_destinations(files, inputs=inputs)


def _build_tree(
    words: Any = (), files: Any = (), data: Any = (), classify: Any = (), out: Path | None = None
) -> None:
    """Build a tree from WordNet."""
    from yolo9000.wordtree import WordTree
    from yolo9000.wordtree.nodes import canonicalise_labels

    words, labels = list(words), []
    if data or classify:
        from yolo9000.data.dataset import Dataset

        datasets = *map(Dataset.load, data), *map(Dataset.load_image_labels, classify)
        spellings = canonicalise_labels(*(dataset.get_known_classes() for dataset in datasets))
        labels = list(dict.fromkeys(spellings.values()))
    if len(files) == 1 and not words:
        tree = WordTree.from_wordnet(files[0], labels)  # so that errors have line numbers
    else:
        words += [line for file in files for _, line in read_numbered_lines(file)]
        if not (words or labels):
            raise InputError("There is nothing to build from. Give words, --from or --data.")
        tree = WordTree.from_wordnet(words, labels)
    _write_or_print_tree(tree, out)


def _list_senses(word: str) -> None:
    """List a word's senses in WordNet."""
    from yolo9000.wordtree import wordnet

    if not (senses := wordnet.find_senses(word)):
        raise InputError(f"{word!r} is not a noun in WordNet. Try another word for it.")
    print("\n".join(map(wordnet.describe_sense, senses)))


def _merge_trees(trees: list[str], out: Path | None = None) -> None:
    """Merge trees or lists of labels into one."""
    from yolo9000.wordtree import WordTree

    _write_or_print_tree(WordTree.merge(*map(WordTree.load, trees)), out)


def _show_tree(picture: Path | None = None, **selection: Any) -> None:
    """Print a tree, or draw it."""
    from yolo9000.report.tree_view import draw_tree

    if picture:
        draw_tree(_load_subtree(**selection), picture)
    else:
        _write_or_print_tree(_load_subtree(**selection))


def _convert_tree(
    out: Path, darknet: bool = False, classes: Path | None = None, **selection: Any
) -> None:
    """Write a tree as an indented tree file, or in Darknet's format."""
    tree = _load_subtree(**selection)
    if darknet or classes:
        make_directory(out.parent)
        names = read_names(classes) if classes else []
        if "" in names:  # a .map file cannot skip a class number
            raise InputError(f"{classes}, line {names.index('') + 1} is blank. Fill or remove it.")
        tree.save_darknet(out, names)
    else:
        _write_or_print_tree(tree, out)


def _load_subtree(
    source: str,
    names: Path | None = None,
    columns: str | None = None,
    under: str | None = None,
    depth: int | None = None,
    find: str | None = None,
) -> "WordTree":
    """The tree, cut down by --under, --find and --depth."""
    from yolo9000.wordtree import WordTree

    tree = WordTree.load(source, names, columns=columns)
    tree = tree.subtree(under) if under else tree
    if find is not None:
        if not (matches := tree.search(find)):
            matches = [tree.index(find)]  # which raises, and suggests a spelling
        tree = tree.restrict_to_nodes(tree.add_ancestors(matches))
    return (
        tree
        if depth is None
        else tree.restrict_to_nodes((tree.depths <= depth).nonzero()[0].tolist())
    )


def _write_or_print_tree(tree: "WordTree", out: Path | None = None) -> None:
    from yolo9000.report.tree_view import format_tree

    if out:
        make_directory(out.parent)
        tree.save(out)
        print(f"Wrote {len(tree)} nodes to {out}")
    else:
        print(format_tree(tree), end="")


_ACTIONS: dict[str, Any] = {
    "build": _build_tree,
    "senses": _list_senses,
    "merge": _merge_trees,
    "show": _show_tree,
    "convert": _convert_tree,
}
