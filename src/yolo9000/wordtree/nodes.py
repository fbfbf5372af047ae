"""Tree nodes and their labels: comparing spellings, parsing, ordering, and merging trees.

Every reader and builder produces a list of `Node`, from which a `WordTree` is made.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from yolo9000.errors import InputError, format_list

TOP = -1
"""The parent of the nodes at the top of a tree."""
UNKNOWN_CLASS = "?"
"""The label of a box whose class is unknown."""
MAX_DEPTH = 100  # WordNet's deepest noun is at 20

_BULLETS = ("- ", "* ", "\u2022 ")
_WITH_ID = re.compile(r"(.*) \[(\S*)\]")  # no spaces: `[alba Group]` is part of a name in eBird
_COMMENT = re.compile(r"\s#\s")


class Node(NamedTuple):
    """A class's name, the index of its parent, perhaps an id such as a wnid, and other names."""

    name: str
    parent: int = TOP
    id: str | None = None
    aliases: tuple[str, ...] = ()


def parse_node(text: str, parent: int = TOP) -> Node:
    """Read `name | alias [id]`. A leading bullet, a trailing colon and a comment are ignored."""
    text = text.replace("\u00a0", " ")
    if "#" in text:
        text = _COMMENT.split(text)[0].rstrip()
    text = (text[2:] if text.startswith(_BULLETS) else text).removesuffix(":")
    node_id = None
    if text.endswith("]") and (match := _WITH_ID.fullmatch(text)):
        text, node_id = match.groups()
    if "|" not in text:
        return Node(text.strip(), parent, node_id)
    name, *aliases = map(str.strip, text.split("|"))
    return Node(name, parent, node_id, tuple(aliases))


def format_node(node: Node) -> str:
    return " | ".join([node.name, *node.aliases]) + (f" [{node.id}]" if node.id else "")


def normalise_label(label: str) -> str:
    """The form in which labels are compared, which ignores case, spacing and underscores."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())


def find_case_sensitive_labels(labels: Iterable[str]) -> set[str]:
    """The labels that equal another in the list when normalised, such as `K` and `k`.

    A list that has both declares them to be different classes, so they must be spelled exactly.
    """
    keys = {label: normalise_label(label) for label in labels}
    counts = Counter(keys.values())
    return {label for label, key in keys.items() if counts[key] > 1}


def get_class_key(label: str, exact: Container[str]) -> str:
    """The key of a label's class: the normalised label, unless it must be spelled exactly."""
    return label if label in exact else normalise_label(label)


def canonicalise_labels(*label_lists: Iterable[str]) -> dict[str, str]:
    """For each label of several lists, the first spelling of its class in any of them.

    `Car` in one list is `car` in another. `K` and `k` are two classes if any list has both.
    """
    lists = list(map(list, label_lists))
    exact = {label for labels in lists for label in find_case_sensitive_labels(labels)}
    ambiguous = set(map(normalise_label, exact))
    first: dict[str, str] = {}
    spellings = {}
    for label in (label for labels in lists for label in labels):
        key = normalise_label(label)
        if key in ambiguous and label not in exact:
            choices = sorted(spelling for spelling in exact if normalise_label(spelling) == key)
            raise InputError(
                f"{label!r} could be any of {format_list(choices)}. "
                "Spell it exactly as one of those."
            )
        spellings[label] = label if label in exact else first.setdefault(key, label)
    return spellings


def sort_preorder(nodes: Mapping[str, Node], parents: Mapping[str, str | None]) -> list[Node]:
    """Turn nodes and parents that are given by key into a list with parent indices.

    The list is depth first with siblings sorted by name, so it does not depend on the input order.
    """
    children = defaultdict(list)
    for key in sorted(nodes, key=lambda key: (normalise_label(nodes[key].name), key), reverse=True):
        children[parents[key]].append(key)
    ordered: list[Node] = []
    pending = [(key, TOP) for key in children.pop(None, [])]
    while pending:
        key, parent = pending.pop()
        pending += [(child, len(ordered)) for child in children.pop(key, [])]
        ordered.append(nodes[key]._replace(parent=parent))
    if children:
        unreached = sorted(nodes[key].name for keys in children.values() for key in keys)
        raise InputError(
            f"The parents of {format_list(unreached)} form a cycle. Change one of them."
        )
    return ordered


def merge_nodes(trees: Sequence[Sequence[Node]]) -> list[Node]:
    """The nodes of several trees as one tree. Nodes with the same id or name become one."""
    spelled = canonicalise_labels(*([node.name for node in tree] for tree in trees))
    ids_by_name = _group_ids_by_name([node for tree in trees for node in tree], spelled)
    merged: dict[str, Node] = {}
    stated_parents: dict[str, set[str]] = {}
    for tree in trees:
        repeats, keys = Counter(spelled[node.name] for node in tree), list[str]()
        for node in tree:
            name = spelled[node.name]
            ids = {node.id} if node.id else ids_by_name[name]
            if len(ids) > 1:
                raise InputError(
                    f"{node.name!r} could be any of {format_list(sorted(ids))}. Use an id."
                )
            key = next(iter(ids), name)
            if not node.id and repeats[name] > 1 and node.parent != TOP:
                key = f"{keys[node.parent]} > {name}"
            keys.append(key)
            merged[key] = _join_nodes(merged.get(key, node), node)
            parent = [] if node.parent == TOP else [keys[node.parent]]
            stated_parents.setdefault(key, set()).update(parent)
    return sort_preorder(merged, _select_deepest_parents(merged, stated_parents))


def _group_ids_by_name(nodes: list[Node], spelled: dict[str, str]) -> dict[str, set[str]]:
    """For each name, the ids of the nodes that have it as their name or as an alias."""
    by_key = defaultdict(set)
    for name in spelled.values():
        by_key[normalise_label(name)].add(name)
    ids: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        for name in (node.name, *node.aliases):
            # An alias that is no node's exact name matches names in any letter case.
            for meant in [spelled[name]] if name in spelled else by_key[normalise_label(name)]:
                ids[meant].update([node.id] if node.id else [])
    return ids


def _join_nodes(first: Node, second: Node) -> Node:
    """The first node, with the second one's names as further aliases."""
    names = {normalise_label(n): n for n in (*first.aliases, second.name, *second.aliases)}
    names.pop(normalise_label(first.name), None)
    return Node(first.name, TOP, first.id or second.id, tuple(names.values()))


def _select_deepest_parents(
    nodes: dict[str, Node], stated: dict[str, set[str]]
) -> dict[str, str | None]:
    """Of the parents that the trees state for a node, the one that descends from all the others."""
    try:
        order = list(TopologicalSorter(stated).static_order())
    except CycleError as error:
        cycle = " > ".join(nodes[key].name for key in error.args[1])
        raise InputError(f"Together the trees form a cycle: {cycle}. Change one.") from None
    ancestors: dict[str, set[str]] = {}
    parents: dict[str, str | None] = {}
    for key in order:
        inherited = set().union(*(ancestors[parent] for parent in stated[key]))
        ancestors[key], deepest = inherited | stated[key], stated[key] - inherited
        if len(deepest) > 1:
            locations = " and under ".join(sorted(nodes[parent].name for parent in deepest))
            raise InputError(
                f"The trees put {nodes[key].name!r} under {locations}. Make them agree, "
                "or build one tree from all the labels with WordNet."
            )
        parents[key] = deepest.pop() if deepest else None
    return parents
