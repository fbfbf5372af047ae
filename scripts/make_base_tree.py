"""Remake the tree of the model `base`, and its map: `make_base_tree.py WNIDS [OUTPUT_DIRECTORY]`.

WNIDS lists the wnid of each classifier row: data/_info/imagenet22k_synsets.txt in `timm`.
Line i of base.map is the index of the node that takes row i, or -1 if that row is not an object.
The plan is in data/wordtree/words/base*.txt, and base.txt describes its syntax.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from yolo9000.files import read_names, read_numbered_lines
from yolo9000.wordtree import WordTree, wordnet
from yolo9000.wordtree.nodes import TOP, Node, normalise_label, sort_preorder

TREES = Path(__file__).parents[1] / "data" / "wordtree"
EXCLUDED = "(excluded)"  # the key of the parent of every branch that is left out
LATIN_NAME = re.compile(r"[A-Z][a-z]+( [a-z-]+){1,2}")


class Entry(NamedTuple):
    """A line of the plan: `name | alias = synset + synset: member, ~member`."""

    indent: int
    names: list[str]
    synsets: list[str]
    members: list[str]


def read_lines(name: str) -> list[str]:
    """The lines of a plan file. A line that ends with a comma continues on the next one."""
    text = "\n".join(line for _, line in read_numbered_lines(TREES / "words" / f"{name}.txt"))
    return re.sub(r",\n\s*", ", ", text).splitlines()


def split_words(text: str, separator: str) -> list[str]:
    return [word.strip() for word in text.split(separator) if word.strip()]


def read_words(name: str) -> list[str]:
    return split_words(",".join(read_lines(name)), ",")


def parse_entry(line: str) -> Entry:
    head, _, members = line.partition(":")
    label, _, synsets = head.partition("=")
    names = split_words(label.replace("*", ""), "|")
    default = [] if "*" in label else names[:1]
    indent = len(line) - len(line.lstrip())
    return Entry(indent, names, split_words(synsets, "+") or default, split_words(members, ","))


@cache
def get_lemmas(key: str) -> list[str]:
    synsets = wordnet.find_senses(key) if wordnet.is_exact(key) else []
    return [name.replace("_", " ") for synset in synsets for name in synset.lemma_names()]


@cache
def get_sense_rank(word: str, key: str) -> int:
    """The index of a synset among a word's senses, which WordNet sorts by frequency."""
    return [*map(wordnet.get_wnid, wordnet.find_senses(word)), key].index(key)


@cache
def list_imagenet_wnids() -> list[str]:
    imagenet = WordTree.load("imagenet1k")
    return sorted(imagenet.ids[imagenet.index(leaf)] for leaf in imagenet.leaves())


class Layout:
    """WordNet's tree of the rows, rearranged by the plan. A key is a wnid, or a group's name.

    Attributes:
        parents: The parent of each key.
        names: The name and aliases that the plan gives to a key.
        merged: For a key that is merged into another, that other key.
        dropped: The keys whose row and children go to their parent.
    """

    def __init__(self, rows: list[str]) -> None:
        outline = list(map(parse_entry, read_lines("base")))
        renamed = list(map(parse_entry, read_lines("base-names")))
        excluded, dropped = read_words("base-excluded"), read_words("base-dropped")
        words = [word for entry in outline + renamed for word in entry.synsets + entry.members]
        words = [word.lstrip("~") for word in words + excluded + dropped]
        self.source = source = WordTree.from_wordnet([*rows, *filter(wordnet.is_exact, words)])
        self.parents = {
            node.id: EXCLUDED if node.parent == TOP else source.ids[node.parent]
            for node in source.nodes
        }
        self.names, self.merged = dict[str, list[str]](), dict[str, str]()
        people = source.add_descendants([source.index(self.find_key("person.n.01"))])
        self.dropped = {*map(self.find_key, dropped), *(source.ids[node] for node in people)}
        branch: list[str | None] = [None]
        for entry in outline:
            branch[entry.indent // 2 + 1 :] = [key := self._add_entry(entry)]
            self.parents[key] = branch[-2]
        for entry in renamed:
            self._add_entry(entry)
        self.parents |= dict.fromkeys(map(self.find_key, excluded), EXCLUDED)
        self.dropped -= set(self.names)
        self._merge_homonyms()
        # A synset without a row is useful only as the parent of several nodes.
        child_counts = Counter(path[-2] for path in self.list_nodes().values() if path[1:])
        rowless = set(source.ids) - {*rows, *self.names}
        self.dropped |= {key for key in rowless if child_counts[key] < 2}

    def find_key(self, word: str) -> str:
        if wordnet.is_exact(word):
            return wordnet.get_wnid(wordnet.find_senses(word)[0])
        return self.source.ids[self.source.index(word)]

    def _add_entry(self, entry: Entry) -> str:
        key, *duplicates = list(map(self.find_key, entry.synsets)) or entry.names[:1]
        self.names[key] = self.names.get(key, []) + entry.names
        for duplicate in duplicates:
            self._merge(duplicate, key)
        for member in entry.members:
            self.parents[child := self.find_key(member.lstrip("~"))] = key
            if member.startswith("~"):
                self.dropped.add(child)
        return key

    def _merge(self, duplicate: str, key: str) -> None:
        if duplicate in self.list_lineage(key):
            self.parents[key] = self.parents[duplicate]
        self.merged[duplicate] = key

    def _merge_homonyms(self) -> None:
        """Merge the nodes of one name and one top-level node, where plants count as food.

        ImageNet searched for each synset's photos by its name, so such rows look the same. The node
        that remains is the plan's, else ImageNet-1k's, else the food, else the most frequent sense.
        """
        plant, food = self.find_key("plant.n.02"), self.find_key("food.n.02")
        imagenet, groups = set(list_imagenet_wnids()), defaultdict(list)
        for key, path in self.list_nodes().items():
            name = (self.names.get(key) or get_lemmas(key))[0]
            rank = key not in self.names, key not in imagenet, path[0] == plant
            group = groups[food if path[0] == plant else path[0], normalise_label(name)]
            group.append((*rank, get_sense_rank(name, key), key))
        for group in groups.values():
            key, *duplicates = (ranked[-1] for ranked in sorted(group))
            for duplicate in duplicates:
                self._merge(duplicate, key)

    def list_lineage(self, key: str | None) -> list[str]:
        """The nodes from the top, or from `EXCLUDED`, down to the one that takes `key`."""
        if key in (None, EXCLUDED):
            return [key] if key else []
        if key in self.merged:
            return self.list_lineage(self.merged[key])
        return self.list_lineage(self.parents[key]) + ([] if key in self.dropped else [key])

    def list_nodes(self) -> dict[str, list[str]]:
        """The lineage of each key that is a node of the tree."""
        lineages = {key: self.list_lineage(key) for key in self.parents}
        return {k: path for k, path in lineages.items() if path[0] != EXCLUDED and path[-1] == k}


class Namer:
    """Gives each node a unique name, and the aliases that no other node has."""

    def __init__(self, layout: Layout, lineages: dict[str, list[str]]) -> None:
        self.layout, self.lineages = layout, lineages
        self.names, self.owners = defaultdict[str, list[str]](list), dict[str, str]()
        self.blocked = re.compile(rf"\b({'|'.join(read_words('base-blocked'))})\b", re.IGNORECASE)
        for key in sorted(layout.names.keys() & lineages.keys()):
            self.names[key] = list(dict.fromkeys(layout.names[key]))
            self.owners |= dict.fromkeys(map(normalise_label, self.names[key]), key)
        self._add_imagenet_names()
        self._add_first_lemmas()
        for key in sorted(lineages, key=lambda key: (len(lineages[key]), key)):
            if not self.names[key] and not any(self.claim_name(key, x) for x in self._qualify(key)):
                sys.exit(f"No name is free for {key}. Give it one in base-names.txt.")
        self._add_aliases()

    def claim_name(self, key: str, name: str) -> bool:
        if is_free := normalise_label(name) not in self.owners:
            self.owners[normalise_label(name)] = key
            self.names[key].append(name)
        return is_free

    def list_lemmas(self, key: str) -> list[str]:
        return [lemma for lemma in get_lemmas(key) if not self.blocked.search(lemma)]

    def _add_imagenet_names(self) -> None:
        """ImageNet-1k's classes keep each lemma that only one of them has.

        Stored labels may use any of those, so base-blocked.txt does not apply to them.
        """
        wnids = list_imagenet_wnids()
        counts = Counter(x for wnid in wnids for x in set(map(normalise_label, get_lemmas(wnid))))
        for wnid in wnids:
            self.claim_name(self.layout.list_lineage(wnid)[-1], get_lemmas(wnid)[0])
        for wnid in wnids:
            for lemma in get_lemmas(wnid):
                if counts[normalise_label(lemma)] == 1:
                    self.claim_name(self.layout.list_lineage(wnid)[-1], lemma)

    def _add_first_lemmas(self) -> None:
        """Of several synsets with one first lemma, the most frequent sense gets it."""
        keys = [key for key in self.lineages if not self.names[key]]
        firsts = [(lemma, key) for key in keys for lemma in self.list_lemmas(key)[:1]]
        for lemma, key in sorted(firsts, key=lambda pair: (get_sense_rank(*pair), pair)):
            self.claim_name(key, lemma)

    def _qualify(self, key: str) -> Iterator[str]:
        """The names for a synset whose first lemma belongs to another node, best first."""
        if not (lemmas := self.list_lemmas(key)):
            return
        first, *others = lemmas
        clear = [
            x for x in others if len(wordnet.find_senses(x)) == 1 and not LATIN_NAME.fullmatch(x)
        ]
        yield from (lemma for lemma in clear if first in lemma)
        yield from clear
        groups = [above for above in self.lineages[key][:-1] if above in self.layout.names]
        for group in (self.names[above][0] for above in reversed(groups)):
            if "(" not in group and group != first:
                yield f"{first} ({group})"

    def _add_aliases(self) -> None:
        """Add the wnids of merged synsets, and each free lemma whose first sense is the synset."""
        for key in sorted({*self.lineages, *self.layout.merged}):
            if (node := self.layout.list_lineage(key)[-1]) in self.lineages:
                for lemma in self.list_lemmas(key):
                    if len(lemma) > 2 and get_sense_rank(lemma, key) == 0:
                        self.claim_name(node, lemma)
                if node != key:
                    self.claim_name(node, key)


def make_tree(rows: list[str]) -> tuple[WordTree, list[int]]:
    """The tree, and the index of the node that takes each row."""
    layout = Layout(rows)
    kept = layout.list_nodes()
    names = Namer(layout, kept).names
    nodes = {
        key: Node(names[key][0], TOP, key if get_lemmas(key) else None, tuple(names[key][1:]))
        for key in kept
    }
    parents = {key: [None, *path][-2] for key, path in kept.items()}
    tree = WordTree.from_nodes(sort_preorder(nodes, parents))
    targets = [layout.list_lineage(row)[-1] for row in rows]
    return tree, [tree.index(names[key][0]) if key in kept else -1 for key in targets]


def main(wnids_path: Path, output_directory: Path = TREES) -> None:
    tree, row_nodes = make_tree(read_names(wnids_path))
    tree.save(output_directory / "base.tree")
    (output_directory / "base.map").write_text("".join(f"{n}\n" for n in row_nodes), newline="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
