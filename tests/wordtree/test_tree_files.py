"""Queries on trees, other tools' files, and merging."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.common import write_file
from yolo9000 import InputError, WordTree
from yolo9000.cli import main


def load_tree_text(text):
    return WordTree.load(write_file("typed.tree", text))


def test_queries_return_known_labels():
    tree = WordTree.load("voc")
    assert tree.ancestors("cow")[-2:] == ["ungulate", "bovid"]
    assert tree.descendants("ungulate") == ["bovid", "cow", "sheep", "horse"]
    assert tree.lowest_common_ancestor("cow", "sheep", "horse") == "ungulate"
    assert tree.subtree("ungulate").path("sheep") == ["ungulate", "bovid", "sheep"]
    assert tree.index("Couch") == tree.index("sofa") == tree.index("n04256520")
    assert WordTree.flat(["a", "b"]).lowest_common_ancestor("a", "b") is None


def test_repeated_names_are_never_guessed():
    tree = load_tree_text("bird\n crane [n1]\n other\nmachine\n crane [n2]\n other")
    assert tree.path("n2") == tree.path("crane [n2]") == ["machine", "crane [n2]"]
    assert tree.index("bird > other") == 2
    with pytest.raises(InputError, match=r"'crane \[n1\]' \(under bird\), 'crane \[n2\]'"):
        tree.path("crane")


def test_only_child_competes_with_an_implicit_other():
    tree = load_tree_text("animal\n dog\n  terrier\n cat")
    untrained = tree.probabilities(np.array([0.0, 9, 0, 0]))
    assert untrained == pytest.approx([1, 1, 0.5, 0], abs=1e-3)
    assert tree.descend(untrained) == tree.index("dog")
    assert tree.descend(tree.probabilities(np.array([0.0, 9, 2, 0]))) == tree.index("terrier")
    darknets = tree.replace_fields(implicit_other=False)
    free = darknets.probabilities(np.array([0.0, 9, 0, 0]))
    assert free[2] == free[1]
    assert darknets.descend(free) == tree.index("dog")
    assert darknets.descend(free, threshold=0) == tree.index("terrier")
    assert darknets.descend(free, threshold=0, depth=1) == tree.index("animal")


def test_darknet_files_store_siblings_contiguously():
    tree = load_tree_text("animal\n dog [n7]\n  fox terrier\n cat\nthing")
    tree.save_darknet("out.tree", ["cat", "n7"])
    assert Path("out.tree").read_text() == "animal -1\nthing -1\nn7 0\ncat 0\nfox_terrier 2\n"
    again = WordTree.load("out.tree")
    assert again.path("fox terrier") == ["animal", "dog", "fox terrier"]
    assert again.read_map("out.map") == ["cat", "dog"]


def test_9k_tree_survives_reading_and_writing(real_data):
    directory = real_data / "darknet"
    tree = WordTree.load(directory / "9k.tree")
    tree.save_darknet("9k.tree", tree.read_map(directory / "coco9k.map"))
    for written, reference in {
        "9k.tree": "9k.tree",
        "9k.names": "9k.names",
        "9k.map": "coco9k.map",
    }.items():
        assert Path(written).read_bytes() == (directory / reference).read_bytes()
    assert (len(set(tree.labels)), len(tree.leaves()), tree.depths.max()) == (9418, 7573, 17)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a -1\nb 2\nc 1", "line 2: its parents form a cycle"),
        ("a -1\n\nb 7", "line 3: the parent 7 is unknown"),
        ("a -1\nb 2\nc 0", "line 2: its parent comes after it"),
        ("a -1\nb", "line 2: expected `label parent`"),
    ],
)
def test_invalid_darknet_trees_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        load_tree_text(text)


def test_open_images_keeps_the_deepest_parent_and_no_parts():
    def make_entry(name, *kinds, **more):
        return {"LabelName": name, "Subcategory": list(kinds), **more}

    animal = make_entry(
        "/m/a", make_entry("/m/b", make_entry("/m/t")), Part=[make_entry("/m/tail")]
    )
    write_file("h.json", json.dumps(make_entry("/m/root", make_entry("/m/t"), animal)))
    write_file("class-descriptions.csv", '/m/a,Animal\n/m/b,"Bear, any"\n/m/t,Teddy')
    tree = WordTree.load("h.json")
    assert (len(tree), tree.path("/m/t")) == (3, ["Animal", "Bear, any", "Teddy"])


def test_real_open_images_hierarchy_loads(real_data):
    tree = WordTree.load(real_data / "openimages" / "bbox_labels_600_hierarchy.json")
    assert tree.path("Dog") == ["Animal", "Mammal", "Carnivore", "Dog"]


def test_merge_joins_trees_by_label():
    coarse, fine = (
        load_tree_text("animal\n terrier [n1]\n cat"),
        load_tree_text("animal\n dog\n  Rat catcher [n1]"),
    )
    merged = WordTree.merge(coarse, fine, ["CAT", "car"])
    assert str(merged) == "animal\n  cat\n  dog\n    terrier | Rat catcher [n1]\ncar\n"
    with pytest.raises(InputError, match="put 'cat' under animal and under pet"):
        WordTree.merge(coarse, load_tree_text("pet\n cat"))
    with pytest.raises(InputError, match="form a cycle"):
        WordTree.merge(coarse, load_tree_text("cat\n animal"))


def test_tree_command_prints_draws_and_converts(capsys):
    assert main(["tree", "show", "voc"]) == 0
    assert load_tree_text(capsys.readouterr().out) == WordTree.load("voc")
    assert (
        main(["tree", "show", "voc", "--under", "animal", "--depth", "2", "--picture", "t.png"])
        == 0
    )
    assert Image.open("t.png").height < 150
    assert main(["tree", "convert", "blood", "blood.tree", "--darknet"]) == 0
    assert WordTree.load("blood.tree").path("monocyte") == ["blood cell", "WBC", "monocyte"]


@pytest.mark.parametrize("seed", range(5))
def test_random_trees_survive_both_formats(seed):
    rng = np.random.default_rng(seed)
    parents = [int(rng.integers(-1, node)) if node else -1 for node in range(30)]
    tree = WordTree([f"kind {n} é" for n in range(30)], parents, [f"n{n}" for n in range(30)])
    tree.save("ours.tree")
    tree.save_darknet("darknet.tree")
    for again in map(WordTree.load, ("ours.tree", "darknet.tree")):
        assert [again.path(name) for name in tree.names] == [tree.path(name) for name in tree.names]


def test_no_break_spaces_are_spaces():
    tree = WordTree.load(write_file("pasted.tree", "red\u00a0cell\u00a0[n1]"))
    assert (tree.names, tree.ids) == (("red cell",), ("n1",))


def test_blank_name_never_shifts_a_darknet_tree_or_its_map(capsys):
    write_file("a.tree", "n1 -1\nn2 0\nn3 0\n")
    write_file("a.names", "pet\n\ndog\n\n")
    assert WordTree.load("a.tree").names == ("pet", "n2", "dog")
    assert main(["tree", "convert", "a.tree", "b.tree", "--map", "a.names"]) == 2
    assert "a.names, line 2 is blank" in capsys.readouterr().err
    write_file("a.names", "pet\n\ncat\ndog\n")
    with pytest.raises(InputError, match=r"4 names.*Blank lines count"):
        WordTree.load("a.tree")
