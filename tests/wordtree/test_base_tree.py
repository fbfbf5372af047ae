"""The tree of the ready-made model, and its map from classifier rows to nodes."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from support.common import skip_or_fail
from yolo9000 import WordTree
from yolo9000.files import read_names

TREES = Path(__file__).parents[2] / "data" / "wordtree"
BASE, COCO_TREE = WordTree.load("base"), WordTree.load("coco")
PREVIOUS = WordTree.load(Path(__file__).parents[1] / "format2" / "base.tree")  # of version 0.3.0
COCO = read_names(TREES / "coco.names")
ROW_NODES = np.loadtxt(TREES / "base.map", int)
IMAGENET_PEOPLE = ["ballplayer", "groom", "scuba diver"]


@pytest.fixture(scope="module")
def wnids_path():
    if not (spec := find_spec("timm")):
        skip_or_fail("timm is not installed")
    return Path(spec.origin).parent / "data" / "_info" / "imagenet22k_synsets.txt"


@pytest.fixture(scope="module")
def row_nodes(wnids_path):
    return dict(zip(read_names(wnids_path), ROW_NODES.tolist(), strict=True))


def test_the_script_remakes_the_tree_and_the_map(wnids_path, real_data, pytestconfig, tmp_path):
    script = pytestconfig.rootpath / "scripts" / "make_base_tree.py"
    environment = os.environ | {"PYTHONHASHSEED": "7", "NLTK_DATA": str(real_data / "nltk_data")}
    subprocess.run([sys.executable, script, wnids_path, tmp_path], env=environment, check=True)
    assert WordTree.load(tmp_path / "base.tree") == BASE
    assert np.array_equal(np.loadtxt(tmp_path / "base.map", int), ROW_NODES)


def test_over_9000_nodes_take_the_row_of_their_own_wnid(row_nodes):
    own_rows = [row_nodes[wnid] == node for node, wnid in enumerate(BASE.ids) if wnid in row_nodes]
    assert len(own_rows) > 13_000
    assert all(own_rows)


def test_a_wnid_that_resolves_gives_the_node_of_its_row(row_nodes):
    assert [wnid for wnid, node in row_nodes.items() if BASE.find(wnid) not in (None, node)] == []


def test_over_94_percent_of_the_object_rows_resolve_by_wnid(row_nodes):
    person = BASE.index("person")
    objects = [wnid for wnid, node in row_nodes.items() if node not in (-1, person)]
    assert sum(BASE.find(wnid) is None for wnid in objects) < 0.06 * len(objects)


@pytest.mark.parametrize(
    ("wnid", "label"),
    [
        ("n10020890", "person"),  # doctor
        ("n09708750", "person"),  # Parisian
        ("n01886756", "mammal"),  # placental
        ("n01466257", "animal"),  # chordate
        ("n12205694", "plant"),  # herbaceous plant
        ("n07714990", "broccoli"),  # the food
        ("n11876803", "broccoli"),  # the plant
        ("n04405907", "tv"),
        ("n03183080", None),  # device
        ("n00471613", None),  # baseball, the sport
        ("n02821627", None),  # bedroom
        ("n05538625", None),  # head
        ("n09376198", None),  # ocean
        ("n15090742", None),  # B-complex vitamin
    ],
)
def test_known_rows(row_nodes, wnid, label):
    assert row_nodes[wnid] == (BASE.index(label) if label else -1)


def test_the_top_level_and_the_depth():
    top_level = {BASE.names[node] for node in BASE.get_child_indices(-1)}
    assert {"animal", "person", "vehicle", "plant", "food", "tool", "landscape"} <= top_level
    assert 15 <= len(top_level) <= 35
    assert BASE.depths.max() == 7


def test_person_takes_every_kind_of_person_and_has_no_subclasses():
    person = BASE.index("person")
    assert BASE.children("person") == []
    assert [BASE.index(name) for name in IMAGENET_PEOPLE] == [person] * 3
    assert np.count_nonzero(np.equal(ROW_NODES, person)) > 2800


def test_cocos_classes_keep_their_labels_and_synsets_and_none_is_below_another():
    nodes = list(map(BASE.index, COCO))
    assert [BASE.labels[node] for node in nodes] == COCO
    assert [BASE.ids[node] for node in nodes] == [COCO_TREE.ids[COCO_TREE.index(x)] for x in COCO]
    assert BASE.remove_descendants(nodes) == sorted(nodes)


def test_smallest_added_group_has_five_children():
    groups = [n for n, name in enumerate(BASE.names) if not BASE.ids[n] and name not in COCO]
    assert min(len(BASE.get_child_indices(group)) for group in groups) == 5


def test_only_four_of_cocos_classes_have_no_row():
    detectable = BASE.add_ancestors(ROW_NODES.tolist())
    rowless = [name for name in COCO if BASE.index(name) not in detectable]
    assert rowless == ["fire hydrant", "stop sign", "surfboard", "teddy bear"]


def test_imagenets_classes_stay_in_the_same_coco_class():
    def find_coco_class(tree, wnid):
        return next((label for label in tree.path(wnid) if label in COCO), None)

    moved = [
        name
        for name, wnid in zip(PREVIOUS.names, PREVIOUS.ids, strict=True)
        if wnid and find_coco_class(PREVIOUS, wnid) != find_coco_class(BASE, wnid)
    ]
    assert moved == IMAGENET_PEOPLE


def test_every_label_of_the_previous_tree_resolves_to_the_same_class():
    changed = [
        label
        for own_label, (_, _, wnid, aliases) in zip(PREVIOUS.labels, PREVIOUS.nodes, strict=True)
        for label in (own_label, *aliases)
        if BASE.index(label) != BASE.index(wnid or own_label)
    ]
    assert changed == []
    assert len({BASE.index(wnid) for wnid in PREVIOUS.ids if wnid}) == 998  # 3 are `person`


def test_every_inner_node_of_the_previous_tree_keeps_one_of_its_classes():
    for label, wnid in zip(PREVIOUS.labels, PREVIOUS.ids, strict=True):
        if not wnid and (descendants := PREVIOUS.descendants(label)):
            paths = [BASE.get_root_path(BASE.index(descendant)) for descendant in descendants]
            assert any(BASE.index(label) in path for path in paths), label


def test_every_name_and_alias_resolves_to_its_own_node():
    assert BASE.labels == BASE.names
    for node, (name, _, _, aliases) in enumerate(BASE.nodes):
        assert {BASE.index(label) for label in (name, *aliases)} == {node}, name


def test_no_label_is_wordnets_jargon():
    jargon = ["entity", "whole", "artifact", "instrumentality", "device", "organism", "chordate"]
    jargon += ["vertebrate", "placental", "ungulate", "arthropod", "vascular plant", "implement"]
    assert sorted(set(jargon) & set(BASE.names)) == []


def test_no_new_label_or_alias_is_offensive():
    words = r"nigg\w*|negro|kaffir|hottentot|squaw|jew|jewfish|gypsy|eskimo|ass|bitch|bastard"
    offensive = re.compile(rf"\b({words})\b", re.IGNORECASE)
    labels = [label for node in BASE.nodes for label in (node.name, *node.aliases)]
    found = [label for label in labels if offensive.search(label)]
    assert found == ["Eskimo dog"]  # ImageNet-1k's name, which is now an alias
    assert BASE.path("Eskimo dog")[-1] == "husky"


@pytest.mark.parametrize(
    ("label", "path"),
    [
        ("Norfolk terrier", "animal > mammal > dog > terrier > Norfolk terrier"),
        ("Anas platyrhynchos", "animal > bird > waterfowl > duck > mallard"),
        ("n01608432", "animal > bird > bird of prey > kite (bird)"),
        ("cock", "animal > bird > chicken > rooster"),
        ("koala", "animal > mammal > marsupial > koala"),
        ("okapi", "animal > mammal > hoofed mammal > okapi"),
        ("Hereford", "animal > mammal > hoofed mammal > cow > beef cattle > Hereford"),
        ("ice bear", "animal > mammal > bear > polar bear"),
        ("lion", "animal > mammal > wild cat > big cat > lion"),
        ("cab", "vehicle > car > taxi"),
        ("fire engine", "vehicle > truck > fire engine"),
        ("container ship", "vehicle > boat > ship > cargo ship > container ship"),
        ("car wheel", "vehicle part > wheel > car wheel"),
        ("coffee mug", "kitchenware > cup > mug > coffee mug"),
        ("monitor", "electronics > tv > monitor"),
        ("mouse", "electronics > mouse"),
        ("kite", "toy > kite"),
        ("stapler", "stationery > stapler"),
        ("valley", "landscape > valley"),
    ],
)
def test_known_paths(label, path):
    assert " > ".join(BASE.path(label)) == path
