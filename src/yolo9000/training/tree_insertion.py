"""Placing added classes in a model's tree, by name and by what it detects in their photos."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from yolo9000.data.spec import ModelSpec
from yolo9000.errors import format_list
from yolo9000.presets import BASE
from yolo9000.wordtree import WordTree
from yolo9000.wordtree.nodes import TOP, normalise_label

MIN_PARENT_PROBABILITY = 0.75  # the mean over a class's photos that puts it under a node
MIN_GROUP_SIZE = 10  # descendants; a smaller group may only resemble the class
MIN_NAMESAKE_PROBABILITY = 0.05  # that mean, below which a class of `base` only shares the name
BRANCH_DEPTH = 2  # "bird" or "mammal": a level that the model gets right for unknown classes
AGREED_FRACTION = 0.7  # of the added classes, whose common parent the others then share


@dataclass(frozen=True)
class Placement:
    """Where K added classes are.

    Attributes:
        tree: The model's tree with the new nodes appended. No existing node is moved.
        nodes: Each class's node in that tree.
        seen_as: (K,) the coarse node that each is detected as, or -1.
        lines: What to tell the user about these positions.
    """

    tree: WordTree
    nodes: list[int]
    seen_as: np.ndarray
    lines: list[str]


def insert_classes(
    spec: ModelSpec, given: WordTree, detected: dict[int, np.ndarray], own_tree: bool
) -> Placement:
    """Place classes of the data's tree `given` in the model's.

    Args:
        detected: For each class, the mean probability in its photos of each of the model's nodes.
        own_tree: Whether `given` is the user's, and decides where the classes go. Otherwise each
            goes under the class that the model detects in its photos.
    """
    old, inferred = spec.tree, _infer_parent_nodes(spec, np.array(list(detected.values())))
    matches, displaced = _match_existing_nodes(spec, given, detected)
    nodes = list(old.nodes)
    for node in displaced:
        nodes[node] = nodes[node]._replace(name=f"{old.names[node]} ({BASE})")
    for label, seen in zip(detected, _choose_parents(spec, inferred).tolist(), strict=True):
        parent, path = TOP if own_tree else seen, given.get_root_path(label)
        # Above the deepest node that both trees have, the model's hierarchy is kept.
        first = max((depth for depth, step in enumerate(path) if step in matches), default=0)
        for step in path[first:]:
            if step not in matches:
                matches[step] = len(nodes)
                nodes.append(given.nodes[step]._replace(parent=parent))
            parent = matches[step]
        known, name = nodes[matches[label]], given.names[label]
        if name not in (known.name, known.id):  # results use the user's spelling
            is_other_name = normalise_label(known.name) != normalise_label(name)
            aliases = (*known.aliases, known.name) if is_other_name else known.aliases
            nodes[matches[label]] = known._replace(name=name, aliases=aliases)
    tree, placed = WordTree.from_nodes(nodes, old.implicit_other), [matches[n] for n in detected]
    return Placement(
        tree,
        placed,
        _find_branches(old, inferred),
        _describe_positions(tree, placed, old, own_tree),
    )


def _infer_parent_nodes(spec: ModelSpec, probabilities: np.ndarray) -> np.ndarray:
    """The deepest group that each of K classes is detected as, or -1, from (K, nodes) means."""
    tree = spec.tree
    sizes = tree.sum_subtrees(np.ones((1, len(tree))))[0]
    is_group = (sizes > MIN_GROUP_SIZE) | ((tree.depths == 1) & (sizes > 1))
    # A model with few classes gives every object one of them, so there a leaf is no evidence.
    if spec.is_ready_made or len(spec.head_tree) == 1:
        is_group[list(spec.head_nodes or [0])] = True
    depths = (probabilities >= MIN_PARENT_PROBABILITY) * is_group * tree.depths
    return np.where(depths.any(axis=1), depths.argmax(axis=1), TOP)


def _find_branches(tree: WordTree, nodes: np.ndarray) -> np.ndarray:
    """Each node's ancestor at `BRANCH_DEPTH`, or the node itself if it is no deeper."""
    return np.array([(TOP, *tree.get_root_path(n)[:BRANCH_DEPTH])[-1] for n in nodes.tolist()])


def _choose_parents(spec: ModelSpec, inferred: np.ndarray) -> np.ndarray:
    """A class that is seen as an ancestor of most others' branch goes into that branch too."""
    classes, branches = spec.means and spec.means.classes, _find_branches(spec.tree, inferred)
    earlier = classes.seen_as[classes.added & (classes.nodes >= 0)] if classes else []
    usual, count = Counter([*branches, *earlier]).most_common(1)[0]
    agreed = count >= AGREED_FRACTION * (len(branches) + len(earlier))
    is_coarser = np.isin(inferred, [TOP, *spec.tree.get_root_path(usual)])
    return np.where(is_coarser & agreed, usual, inferred)


def _simplify_name(name: str) -> str:
    """A name without its qualifier in brackets, punctuation and spaces, in lower case."""
    return re.sub(r" \(.*\)$|[\W_]", "", normalise_label(name))


def _match_existing_nodes(
    spec: ModelSpec, given: WordTree, detected: dict[int, np.ndarray]
) -> tuple[dict[int, int], set[int]]:
    """The model's node for each class or ancestor that it has, and the nodes that lose their name.

    `base` has so many names that one may mean something else: its "jack" is a fruit. So a class's
    name counts only if the photos show something from that branch of the tree.
    """
    tree, ids = spec.tree, set(spec.tree.ids)
    lacking = set(tree.find_missing_labels(given.names))
    earlier = tree.add_ancestors(spec.means.classes.find_added_nodes() if spec.means else [])
    namesakes = defaultdict(list)
    for node, (name, _, _, aliases) in enumerate(tree.nodes if spec.is_ready_made else ()):
        for spelling in {name, *aliases}:
            namesakes[_simplify_name(spelling)].append(node)
    # Of two classes such as "Bull" and "bull (statue)", only an exact name can be the model's.
    key_counts = Counter(_simplify_name(given.names[label]) for label in detected)

    def find_known_node(label: int) -> int | None:
        name, _, own_id, _ = given.nodes[label]
        if own_id and (node := tree.find(own_id)) is not None:
            return node
        if label not in detected or not spec.is_ready_made or name in ids:
            return None if name in lacking else tree.find(name)
        key = re.sub(r"[\W_]", "", normalise_label(name))
        nodes = [] if name in lacking else tree.find_by_name(name) or [tree.index(name)]
        nodes += namesakes[key] if key_counts[key] == 1 else []
        for node in sorted(nodes, key=lambda node: (node not in earlier, -detected[label][node])):
            branch = tree.get_root_path(node)[np.clip(tree.depths[node] - 1, 1, BRANCH_DEPTH) - 1]
            if node in earlier or detected[label][branch] >= MIN_NAMESAKE_PROBABILITY:
                return node
        return None

    matches: dict[int, int] = {}
    # Two classes that the model takes for synonyms stay two, and the one with its name is merged.
    for label in sorted(
        given.add_ancestors(detected), key=lambda n: not tree.find_by_name(given.names[n])
    ):
        if (known := find_known_node(label)) is not None and known not in matches.values():
            matches[label] = known
    names = {given.names[label]: matches.get(label) for label in detected}
    displaced = {
        n
        for name, node in names.items()
        for n in tree.find_by_name(name)
        if n != node and name not in lacking
    }
    return matches, displaced - set(matches.values())


def _describe_positions(
    tree: WordTree, nodes: list[int], old: WordTree, own_tree: bool
) -> list[str]:
    groups = defaultdict(list)
    for node in nodes:
        above, label = (
            [step for step in tree.get_root_path(node) if step < len(old)],
            tree.labels[node],
        )
        heading = (
            f"Added under {tree.labels[above[-1]]}" if above else "Added at the top of the tree"
        )
        if node < len(old):
            heading = "Merged with classes that the model had"
            is_renamed = normalise_label(old.labels[node]) != normalise_label(label)
            label += f" (its {old.labels[node]})" if is_renamed else ""
        groups[heading].append(label)
    lines = [f"{heading}: {format_list(names, 50)}." for heading, names in groups.items()]
    if not own_tree and max(nodes) >= len(old):
        lines.append("These positions follow from the photos. Use --tree to set them.")
    return lines
