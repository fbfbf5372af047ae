"""The WordTree: a class hierarchy whose nodes are looked up by name, alias or id."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from yolo9000.errors import InputError, format_list
from yolo9000.files import PathLike, open_for_writing
from yolo9000.wordtree import formats
from yolo9000.wordtree.hierarchy import Hierarchy
from yolo9000.wordtree.nodes import (
    TOP,
    Node,
    find_case_sensitive_labels,
    merge_nodes,
    normalise_label,
)


class WordTree(Hierarchy):
    """A hierarchy of classes, with a softmax over each group of siblings.

    A flat softmax is a tree of one level. A label is a node's name, one of its aliases, or its id.
    Letter case is ignored, unless it is the only difference between two nodes, such as `K` and `k`.

    Args:
        names: The name of each node. Names may repeat.
        parents: The index of each node's parent, or -1. Parents come before their children.
        ids: Each node's id, such as a wnid, or None.
        aliases: Each node's other names.
        implicit_other: Whether an only child competes with an unnamed sibling, "some other kind".
            Without one, its probability equals its parent's, as in Darknet.
    """

    def __init__(
        self,
        names: Sequence[str],
        parents: Sequence[int],
        ids: Sequence[str | None] | None = None,
        aliases: Sequence[Sequence[str]] | None = None,
        implicit_other: bool = True,
    ) -> None:
        if len(names) != len(parents):
            raise InputError(f"{len(names)} names have {len(parents)} parents. Give one for each.")
        super().__init__(parents, implicit_other)
        self.names = tuple(names)
        self.ids = tuple(ids or [None] * len(names))
        self.aliases = tuple(map(tuple, aliases or [()] * len(names)))

    @classmethod
    def from_nodes(cls, nodes: Sequence[Node], implicit_other: bool = True) -> "WordTree":
        names, parents, ids, aliases = zip(*nodes, strict=True) if nodes else ((), (), (), ())
        return cls(names, parents, ids, aliases, implicit_other)

    @classmethod
    def flat(cls, names: Sequence[str]) -> "WordTree":
        """A tree whose labels are all siblings."""
        return cls(names, [TOP] * len(names))

    @classmethod
    def load(
        cls,
        source: PathLike,
        names: PathLike | None = None,
        *,
        columns: str | Sequence[str | int] | None = None,
    ) -> "WordTree":
        """Read a shipped tree by name, or read a file.

        Args:
            source: The name, or an indented tree file, a taxonomy table, Darknet's tree file or
                Open Images' hierarchy.
            names: The file of class names for Darknet or Open Images, if it is not beside `source`.
            columns: The headings or numbers of a table's levels from the top down, as a list or
                separated by commas. `"species|common name"` adds aliases to the last level.
        """
        references = columns.split(",") if isinstance(columns, str) else columns or ()
        nodes, from_darknet = formats.read_tree(source, names, [str(c).strip() for c in references])
        return cls.from_nodes(nodes, implicit_other=not from_darknet)

    @classmethod
    def from_wordnet(
        cls, words: Iterable[str] | PathLike = (), labels: Sequence[str] = ()
    ) -> "WordTree":
        """Build the smallest tree that holds these words from WordNet, as the paper does.

        Args:
            words: Wnids, synset names or plain words, or a file with one on each line.
                `mouse = mouse.n.04` chooses a sense. `platelet < blood cell` chooses a parent,
                and also works for a label that WordNet lacks.
            labels: A dataset's classes. Each is read as a plain word, unless `words` gives it a
                sense or a parent.
        """
        from yolo9000.wordtree.builder import build_nodes

        return cls.from_nodes(build_nodes(words, labels))

    @classmethod
    def merge(cls, *label_sets: "WordTree | Sequence[str]") -> "WordTree":
        """Merge trees and lists of labels. Nodes with the same id or name become one."""
        trees = [
            label_set if isinstance(label_set, WordTree) else cls.flat(label_set)
            for label_set in label_sets
        ]
        return cls.from_nodes(merge_nodes([tree.nodes for tree in trees]))

    def save(self, path: PathLike) -> None:
        """Write a tree file, with each label indented under its parent."""
        with open_for_writing(Path(path)) as file:
            file.write(str(self))

    def save_darknet(self, path: PathLike, classes: Sequence[str] = ()) -> None:
        """Write Darknet's tree file with `.names` beside it, and a `.map` if given `classes`."""
        mapped = [self.index(label) for label in classes]
        formats.write_darknet_files(Path(path), self.nodes, self._children, mapped)

    def read_map(self, path: PathLike) -> list[str]:
        """The labels that a Darknet `.map` file picks from this tree."""
        return [self.labels[node] for node in formats.read_map(Path(path), len(self))]

    def to_config(self) -> dict[str, Any]:
        """The constructor's arguments, for JSON."""
        return {
            "names": list(self.names),
            "parents": self.parents.tolist(),
            "ids": list(self.ids) if any(self.ids) else None,
            "aliases": list(map(list, self.aliases)) if any(self.aliases) else None,
            "implicit_other": self.implicit_other,
        }

    def replace_fields(self, **arguments: Any) -> "WordTree":
        """A copy with other values for some of the constructor's arguments."""
        return WordTree(**self.to_config() | arguments)

    @cached_property
    def nodes(self) -> list[Node]:
        return list(map(Node, self.names, self.parents.tolist(), self.ids, self.aliases))

    @cached_property
    def _name_keys(self) -> list[str]:
        return list(map(normalise_label, self.names))

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Each node's name, made unique where it repeats: `mouse [n03793489]`, `dog > other`."""
        counts, repeats, labels = Counter(self._name_keys), Counter(self.names), list(self.names)
        for node, key in enumerate(self._name_keys):
            if counts[key] > 1 and self.ids[node]:
                labels[node] += f" [{self.ids[node]}]"
            elif repeats[self.names[node]] > 1 and self.parents[node] != TOP:
                labels[node] = f"{labels[self.parents[node]]} > {labels[node]}"
        duplicates = {label for label, count in Counter(labels).items() if count > 1}
        return tuple(f"{x} [{i}]" if x in duplicates else x for i, x in enumerate(labels))

    @cached_property
    def _by_alias(self) -> dict[str, int]:
        return {alias: node for node, others in enumerate(self.aliases) for alias in others}

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return (
            self._by_alias
            | _index_unique_spellings(self.names)
            | _index_unique_spellings(self.labels)
        )

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return _index_unique_spellings(self._name_keys)

    @cached_property
    def _namesakes(self) -> dict[str, list[int]]:
        nodes: dict[str, list[int]] = {}
        for node, key in enumerate(self._name_keys):
            nodes.setdefault(key, []).append(node)
        return nodes

    @cached_property
    def _index(self) -> dict[str, int]:
        """The node of every normalised label. Most look-ups need only the quicker `_by_name`."""
        index = {normalise_label(alias): node for alias, node in self._by_alias.items()}
        index |= {
            normalise_label(node_id): node for node, node_id in enumerate(self.ids) if node_id
        }
        qualified = [""] * len(self)
        for node, (name, parent, _, _) in enumerate(self.nodes):
            if parent != TOP and self._name_keys[node] not in self._by_name:
                qualified[node] = normalise_label(f"{self.labels[parent]} > {name}")
        return (
            index
            | _index_unique_spellings(qualified)
            | _index_unique_spellings(list(map(normalise_label, self.labels)))
        )

    def __contains__(self, label: str) -> bool:
        return self.find(label) is not None or normalise_label(label) in self._namesakes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WordTree) and self.to_config() == other.to_config()

    def __str__(self) -> str:
        return formats.format_outline(self.nodes, self._children)

    def __repr__(self) -> str:
        return f"<WordTree of {len(self)} labels: {format_list(self.names, 5)}>"

    def find(self, label: str) -> int | None:
        """The node of a label, or None if no node or more than one has that label."""
        if (key := normalise_label(label)) in self._by_name and label not in self._by_alias:
            return self._by_name[key]
        return self._by_spelling.get(label, self._index.get(key))

    def find_all(self, labels: Sequence[str]) -> list[int | None]:
        """`find` for all of a dataset's classes.

        If the dataset has both `K` and `k`, each finds only a node with exactly that spelling.
        """
        exact = find_case_sensitive_labels(labels)
        return [
            None if node is None or (label in exact and not self._is_spelled(node, label)) else node
            for label, node in zip(labels, map(self.find, labels), strict=True)
        ]

    def _is_spelled(self, node: int, label: str) -> bool:
        return label in (self.names[node], self.labels[node], self.ids[node], *self.aliases[node])

    def find_missing_labels(self, labels: Sequence[str]) -> list[str]:
        """The classes of a dataset that are not in this tree."""
        exact = find_case_sensitive_labels(labels)
        return [
            label
            for label, node in zip(labels, self.find_all(labels), strict=True)
            if node is None and not (label in self.names if label in exact else label in self)
        ]

    def find_by_name(self, name: str) -> list[int]:
        """All the nodes with this name, in any letter case."""
        return list(self._namesakes.get(normalise_label(name), ()))

    def search(self, words: str) -> list[int]:
        """The nodes whose name, alias or id has these whole words. If none has, any part counts."""
        key = normalise_label(words)
        texts = [
            [normalise_label(text) for text in (name, node_id or "", *aliases)]
            for name, _, node_id, aliases in self.nodes
        ]
        for pattern in (re.compile(rf"\b{re.escape(key)}\b"), re.compile(re.escape(key))):
            if nodes := [n for n, own in enumerate(texts) if any(map(pattern.search, own))]:
                break
        return nodes

    def index(self, label: str) -> int:
        """The node of a label, which is also its class logit. An unknown label is an error."""
        if (node := self.find(label)) is not None:
            return node
        if namesakes := self.find_by_name(label):
            choices = (f"{self.labels[n]!r} ({self._describe_position(n)})" for n in namesakes)
            raise InputError(
                f"Several nodes are called {label!r}. Write one of {format_list(choices)}."
            )
        close = get_close_matches(normalise_label(label), self._index, n=1)
        hint = f" Did you mean {self.labels[self._index[close[0]]]!r}?" if close else ""
        raise InputError(f"Unknown label {label!r}. Known: {format_list(self.labels)}.{hint}")

    def _describe_position(self, node: int) -> str:
        parent = self.parents[node]
        return "at the top" if parent == TOP else f"under {self.names[parent]}"

    def _get_labels(self, nodes: Iterable[int]) -> list[str]:
        return [self.labels[node] for node in nodes]

    def path(self, label: str) -> list[str]:
        """The labels from the top of the tree down to this one."""
        return self._get_labels(self.get_root_path(self.index(label)))

    def get_scored_path(self, node: int, probabilities: np.ndarray) -> list[tuple[str, float]]:
        """(label, probability) from the top down to a node, from (len(tree),) probabilities."""
        return [
            (self.labels[step], float(probabilities[step])) for step in self.get_root_path(node)
        ]

    def ancestors(self, label: str) -> list[str]:
        """The labels above this one, from the top down."""
        return self.path(label)[:-1]

    def children(self, label: str) -> list[str]:
        """The labels directly below this one."""
        return self._get_labels(self.get_child_indices(self.index(label)))

    def descendants(self, label: str) -> list[str]:
        """All labels below this one, in the tree's order."""
        return self._get_labels(sorted(self.add_descendants([self.index(label)]))[1:])

    def leaves(self) -> list[str]:
        """The labels that have no children."""
        return self._get_labels(
            node for node in range(len(self)) if not self.get_child_indices(node)
        )

    def lowest_common_ancestor(self, *labels: str) -> str | None:
        """The deepest label on all their paths, or None if they have different roots."""
        shared = set.intersection(*(set(self.get_root_path(self.index(label))) for label in labels))
        return self.labels[max(shared)] if shared else None

    def subtree(self, label: str) -> "WordTree":
        """A tree of this label and its descendants."""
        return self.restrict_to_nodes(self.add_descendants([self.index(label)]))

    def restrict_to_nodes(self, nodes: Iterable[int]) -> "WordTree":
        """A tree of just these nodes, each under its nearest ancestor among them."""
        new_index = {node: position for position, node in enumerate(sorted(nodes))}
        kept = []
        for node in new_index:
            above = [new_index[n] for n in self.get_root_path(node)[:-1] if n in new_index]
            kept.append(self.nodes[node]._replace(parent=above[-1] if above else TOP))
        return self.from_nodes(kept, self.implicit_other)


def _index_unique_spellings(spellings: Sequence[str]) -> dict[str, int]:
    """The node of each spelling that only one node has."""
    counts = Counter(spellings)
    return {text: node for node, text in enumerate(spellings) if text and counts[text] == 1}
