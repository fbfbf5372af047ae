"""The hierarchical softmax, and the indented tree file."""

import numpy as np
import pytest

from support.common import write_file
from yolo9000 import InputError, WordTree

PETS = WordTree(["animal", "dog", "terrier", "poodle", "cat", "thing"], [-1, 0, 1, 1, 0, -1])
TYPED = "animal\n  dog\n    terrier\n    poodle\n  cat\nthing\n"


def test_blood_tree_has_known_structure():
    tree = WordTree.load("blood")
    assert len(tree) == 9
    assert tree.path("Neutrophil") == ["blood cell", "WBC", "neutrophil"]
    assert tree.path("platelets") == ["blood cell", "Platelets"]


def test_softmax_and_path_products_match_known_values():
    logits = np.log([9, 3, 1, 4, 1, 1])
    np.testing.assert_allclose(PETS.softmax(logits), [0.9, 0.75, 0.2, 0.8, 0.25, 0.1])
    np.testing.assert_allclose(PETS.probabilities(logits), [0.9, 0.675, 0.135, 0.54, 0.225, 0.1])


@pytest.mark.parametrize(
    ("threshold", "label"), [(0.0, "poodle"), (0.5, "poodle"), (0.6, "dog"), (0.95, "animal")]
)
def test_descent_compares_absolute_probabilities(threshold, label):
    probabilities = PETS.probabilities(np.log([9, 3, 1, 4, 1, 1]))
    assert PETS.names[PETS.descend(probabilities, threshold)] == label


@pytest.mark.parametrize("seed", range(10))
def test_random_trees_have_leaf_probabilities_that_sum_to_one(seed):
    rng = np.random.default_rng(seed)
    parents = [int(rng.integers(-1, node)) for node in range(40)]
    tree = WordTree([f"n{node}" for node in range(40)], parents, implicit_other=False)
    probabilities = tree.probabilities(rng.normal(0, 30, (5, 3, 40)))
    leaves = np.setdiff1d(np.arange(40), parents)
    np.testing.assert_allclose(probabilities[..., leaves].sum(axis=-1), 1)
    assert np.isin(tree.descend(probabilities, -1), leaves).all()
    tree.save("random.tree")
    again = WordTree.load("random.tree")
    assert all(again.path(name) == tree.path(name) for name in tree.names)


@pytest.mark.parametrize(
    "text",
    [
        TYPED,
        "\ufeff" + TYPED.replace("\n", "  \r\n\r\n"),
        TYPED.replace("  ", "\t"),
        TYPED.replace("  ", "\u00a0\u00a0"),
        "# pets\n- animal\n  - dog  # loyal\n    * terrier\n    * poodle\n  - cat\n- thing",
        "animal:\n dog:\n     terrier\n     poodle\n cat\nthing",
    ],
)
def test_tree_file_reader_accepts_format_variants(text):
    assert WordTree.load(write_file("pets.tree", text)) == PETS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n    b\n  c\n", "line 3: 'c' lines up with no label"),
        ("a\n  b\n\n  b\n", "line 4: 'b' is already on line 2"),
        ("# nothing\n", "has no labels"),
        ("a\n".encode("utf-16"), "Save it as UTF-8"),
        ("".join(f"{' ' * n}n{n}\n" for n in range(200)), "more than 100 levels"),
    ],
)
def test_bad_tree_files_name_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        WordTree.load(write_file("bad.tree", content))


def test_unknown_names_get_a_hint():
    with pytest.raises(InputError, match="Did you mean 'terrier'"):
        PETS.path("terier")
    with pytest.raises(InputError, match="one of: 9k, base, blood"):
        WordTree.load("blod")
