"""Building a tree from a list of words and WordNet's graph, as in the paper's section 4.

A line of the list is `name | alias = sense < parent`, where all but the name is optional.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yolo9000.errors import InputError, warn_input
from yolo9000.files import PathLike, read_numbered_lines
from yolo9000.wordtree import wordnet
from yolo9000.wordtree.nodes import (
    MAX_DEPTH,
    Node,
    find_case_sensitive_labels,
    get_class_key,
    normalise_label,
    sort_preorder,
)

MAX_PROBLEMS_SHOWN = 20

Parents = dict[str, str | None]


@dataclass(frozen=True)
class _Concept:
    """A node that the user asked for.

    Attributes:
        key: Its wnid. For a label that WordNet lacks, a space and then its name.
        names: What the user calls it; empty if it was given by wnid or synset name.
        parent: The key of the parent that replaces WordNet's.
        where: Its file and line number, as the start of an error message.
    """

    key: str
    synset: wordnet.Synset | None
    names: tuple[str, ...] = ()
    parent: str | None = None
    where: str = ""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else self.key


def build_nodes(words: Iterable[str] | PathLike, labels: Sequence[str]) -> list[Node]:
    """The nodes of `WordTree.from_wordnet`, which describes the arguments."""
    concepts = _read_concepts(words, labels)
    graph = _Graph(concepts)
    requested = sorted(graph.synsets)
    parents = _collapse_single_children(_insert_concepts(graph, requested), set(requested))

    given_names = defaultdict(set)
    for concept in concepts:
        given_names[concept.key].add(concept.names)
    taken = {normalise_label(name) for concept in concepts for name in concept.names}
    nodes = {}
    for key in parents:
        synset = graph.synsets[key]
        spellings = [name for names in sorted(given_names[key]) for name in names]
        names = list({normalise_label(name): name for name in spellings}.values())
        if not names:
            assert synset
            usual = synset.lemma_names()[0].replace("_", " ")
            # An added ancestor must not take a name that the user gave to another node.
            names = [synset.name() if normalise_label(usual) in taken else usual]
        nodes[key] = Node(names[0], id=key if synset else None, aliases=tuple(names[1:]))
    return sort_preorder(nodes, parents)


def _insert_concepts(graph: "_Graph", requested: list[str]) -> Parents:
    """Concepts with one path go in first. Each other one adds its path with fewest new nodes."""
    parents: Parents = {}

    def count_new_nodes(path: tuple[str, ...]) -> int:
        return next((count for count, key in enumerate(path) if key in parents), len(path))

    for key in sorted(requested, key=lambda key: len(graph.find_root_paths(key)) > 1):
        path = min(
            graph.find_root_paths(key),
            key=lambda path: (count_new_nodes(path), len(path), path[::-1]),
        )
        parents.update(zip(path[: count_new_nodes(path)], (*path[1:], None), strict=False))
    return parents


def _collapse_single_children(parents: Parents, requested: set[str]) -> Parents:
    """Remove the ancestors with one child that were not asked for: they distinguish nothing."""
    children = Counter(parents.values())
    kept = {key for key in parents if key in requested or children[key] > 1}

    def find_kept_ancestor(key: str) -> str | None:
        parent = parents[key]
        return parent if parent is None or parent in kept else find_kept_ancestor(parent)

    return {key: find_kept_ancestor(key) for key in sorted(kept)}


class _Graph:
    """WordNet's is-a links, except where the user has chosen another parent."""

    def __init__(self, concepts: list[_Concept]) -> None:
        self.synsets = {concept.key: concept.synset for concept in concepts}
        self._reparented: dict[str, _Concept] = {}
        self._paths: dict[str, list[tuple[str, ...]]] = {}
        for concept in concepts:
            first = self._reparented.setdefault(concept.key, concept) if concept.parent else concept
            if first.parent != concept.parent:
                raise InputError(f"{concept.where}{concept.name!r} has two parents. Keep one.")

    def find_root_paths(self, key: str, below: tuple[str, ...] = ()) -> list[tuple[str, ...]]:
        """Every path from a node up to the root. `below` is the path so far, to detect cycles."""
        if key in below or len(below) > MAX_DEPTH:
            concept = next(filter(None, map(self._reparented.get, reversed(below))))
            defect_type = "makes a cycle" if key in below else f"is over {MAX_DEPTH} levels deep"
            raise InputError(
                f"{concept.where}the parent of {concept.name!r} {defect_type}. Change it."
            )
        if key not in self._paths:
            upwards = [
                path
                for p in self._get_parents(key)
                for path in self.find_root_paths(p, (*below, key))
            ]
            self._paths[key] = [(key, *path) for path in upwards or [()]]
        return self._paths[key]

    def _get_parents(self, key: str) -> list[str]:
        if key in self._reparented:
            return [str(self._reparented[key].parent)]
        above = {
            wordnet.get_wnid(synset): synset for synset in wordnet.get_hypernyms(self.synsets[key])
        }
        self.synsets |= above
        return list(above)


def _read_concepts(words: Iterable[str] | PathLike, labels: Sequence[str]) -> list[_Concept]:
    """Resolve every word and label, or raise one error that lists all the unclear ones."""
    if isinstance(words, str | os.PathLike):
        lines = [
            _Line.parse(x, f"{words}, line {n}: ") for n, x in read_numbered_lines(Path(words))
        ]
    else:
        lines = [_Line.parse(word, "") for word in words if word.strip()]
    resolver = _Resolver(lines, labels)
    concepts = resolver.resolve_concepts()
    if resolver.chosen_senses:
        senses = "".join(f"\n  {line}" for line in dict.fromkeys(resolver.chosen_senses))
        warn_input(f"WordNet has several senses for some words, and these were chosen:{senses}")
    if problems := list(dict.fromkeys(resolver.problems)):
        hidden = len(problems) - MAX_PROBLEMS_SHOWN
        more = [f"And {hidden} more."] if hidden > 0 else []
        raise InputError("\n".join(problems[:MAX_PROBLEMS_SHOWN] + more))
    return concepts


@dataclass(frozen=True)
class _Line:
    """One line of the list of words."""

    names: tuple[str, ...]
    sense: str = ""
    parent: str = ""
    where: str = ""

    @classmethod
    def parse(cls, text: str, where: str) -> "_Line":
        text, _, parent = map(str.strip, text.partition("<"))
        label, _, sense = map(str.strip, text.partition("="))
        return cls(tuple(name.strip() for name in label.split("|")), sense, parent, where)

    @property
    def word(self) -> str:
        return self.sense or self.names[0]

    @property
    def is_bare(self) -> bool:
        return len(self.names) == 1 and not (self.sense or self.parent)


class _Resolver:
    """Finds the concept of each line and label.

    A line that gives a word a sense or a parent also applies wherever that word appears alone.

    Attributes:
        problems: A message for each word that could not be resolved.
        chosen_senses: A message for each word that was given one of several senses.
    """

    def __init__(self, lines: list[_Line], labels: Sequence[str]) -> None:
        choices = [line for line in lines if not line.is_bare]
        self._exact = find_case_sensitive_labels(labels) | find_case_sensitive_labels(
            line.names[0] for line in choices
        )
        chosen = {self._get_class_key(name) for line in choices for name in line.names}
        self._lines = [
            line
            for line in (*lines, *(_Line((label,)) for label in labels))
            if not (line.is_bare and self._get_class_key(line.word) in chosen)
        ]
        self._parents = {self._get_class_key(line.parent) for line in choices if line.parent}
        words = [*(line.word for line in self._lines), *self._parents]
        self._suggestions = wordnet.Suggestions(words)
        self.problems: list[str] = []
        self.chosen_senses: list[str] = []

    def _get_class_key(self, name: str) -> str:
        return get_class_key(name, self._exact)

    def resolve_concepts(self) -> list[_Concept]:
        line_concepts = [(line, self._resolve_concept(line)) for line in self._lines]
        named = {
            self._get_class_key(name): concept
            for line, concept in line_concepts
            for name in line.names
        }
        concepts = []
        for line, concept in line_concepts:
            if line.parent and (key := self._get_class_key(line.parent)) not in named:
                named[key] = self._resolve_concept(
                    _Line.parse(line.parent, line.where), "the parent "
                )
                concepts.append(named[key])
            above = named[self._get_class_key(line.parent)] if line.parent else None
            concepts.append(replace(concept, parent=above.key) if concept and above else concept)
        resolved = list(filter(None, concepts))
        self._check_distinct(resolved)
        return resolved

    def _resolve_concept(self, line: _Line, role: str = "") -> _Concept | None:
        """The line's concept, not yet with its parent; None if a problem was recorded instead."""
        word, identity = line.word, self._get_class_key(line.word)
        can_be_new = line.parent and not line.sense and not wordnet.is_exact(word)
        senses = wordnet.find_plausible_senses(word)
        if len(senses) > 1 and identity in self._parents and not line.parent:
            senses = wordnet.filter_parent_senses(senses)
        if can_be_new and (len(senses) != 1 or word in self._exact):
            return _Concept(f" {identity}", None, line.names, where=line.where)
        if len(senses) != 1:
            advice = self._suggestions.format_suggestion(" | ".join(line.names), word)
            self.problems.append(f"{line.where}{role}{advice}")
            return None
        if len(wordnet.find_senses(word)) > 1:
            self.chosen_senses.append(f"{word!r} is {wordnet.describe_sense(senses[0])}")
        given_names = tuple(name for name in line.names if not wordnet.is_exact(name))
        return _Concept(wordnet.get_wnid(senses[0]), senses[0], given_names, where=line.where)

    def _check_distinct(self, concepts: list[_Concept]) -> None:
        """Classes that differ only in letter case must not share a synset."""
        first: dict[tuple[str, str], str] = {}
        for concept in concepts:
            for name in self._exact.intersection(concept.names[:1]):
                if (other := first.setdefault((concept.key, normalise_label(name)), name)) != name:
                    self.problems.append(
                        f"{concept.where}{other!r} and {name!r} are one word to WordNet. "
                        f"Give each a parent, as in '{name} < PARENT'."
                    )
