"""`K` and `k`, declared apart, are two classes. Elsewhere letter case does not count."""

import json
from dataclasses import replace

import pytest

from support.common import write_file, write_image
from support.plans import load_training_data
from yolo9000 import Dataset, InputError, WordTree, fit, load, score_detections

BOXES = [[10, 10, 30, 40], [50, 10, 70, 40]]


def make_two_class_dataset(*classes):
    """Each image has the first class on the left and the second on the right."""
    images = [write_image(f"{'-'.join(classes).encode().hex()}/{n}.png") for n in range(3)]
    splits = ["train", "train", "val"]
    detected = Dataset.from_images(images, [BOXES] * 3, [["a", "b"]] * 3, splits=splits)
    return replace(detected, classes=classes)


def list_trained_labels(*sets, **options):
    data = load_training_data(list(sets), **options)
    return [[data.tree.labels[n] for n in source[0].labels] for source in data.boxed_sources]


def test_tree_keeps_case_variants_distinct_in_every_format():
    tree = WordTree.load(write_file("chess.tree", "king\n  K\n  k\nPawn\n  Ab\n  ab"))
    tree.save("again.tree")
    tree.save_darknet("darknet.tree")
    for copy in (tree, *map(WordTree.load, ("again.tree", "darknet.tree")), WordTree.merge(tree)):
        assert copy.children("KING") == ["K", "k"]
        assert [copy.path(label)[-1] for label in ("k", "K", "pawn")] == ["k", "K", "Pawn"]
        with pytest.raises(InputError, match=r"Several nodes are called 'AB'.*'Ab'.*'ab'"):
            copy.index("AB")


def test_spelling_decides_between_nodes_with_ids_or_other_parents():
    tree = WordTree.load("imagenet1k")
    assert tree.index("Cardigan") == tree.index("cardigan [n02113186]") == tree.index("n02113186")
    assert tree.index("cardigan") == tree.index("n02963159")
    sides = WordTree(["white", "K", "black", "k"], [-1, 0, -1, 2])
    assert [sides.index(label) for label in ("K", "k", "White > k")] == [1, 3, 1]


def test_merging_joins_other_cases_only_where_no_list_has_both():
    assert WordTree.merge(["k", "Car"], ["K", "k", "car"]).labels == ("Car", "K", "k")
    with pytest.raises(InputError, match="'AB' could be any of Ab, ab"):
        WordTree.merge(["Ab", "ab"], ["AB"])


def test_training_keeps_case_variants_distinct():
    assert list_trained_labels(make_two_class_dataset("K", "k")) == [["K", "k"]]
    sets = (
        make_two_class_dataset("k", "Car"),
        make_two_class_dataset("K", "k"),
        make_two_class_dataset("car", "K"),
    )
    assert list_trained_labels(*sets) == [["k", "Car"], ["K", "k"], ["Car", "K"]]
    assert list_trained_labels(make_two_class_dataset("K", "k"), classes=["k"]) == [["k"]]
    sets = make_two_class_dataset("Car", "bus"), make_two_class_dataset("car", "van")
    assert list_trained_labels(*sets, classes=["CAR"]) == [["Car"], ["Car"]]


def test_tree_with_one_case_variant_lacks_the_other():
    chess = make_two_class_dataset("K", "k")
    with pytest.raises(InputError, match=r"Unknown labels in the train images of images: k\."):
        list_trained_labels(chess, tree=WordTree.flat(["K"]))
    assert list_trained_labels(chess, tree=WordTree.flat(["K"]), classes=["K"]) == [["K"]]
    assert list_trained_labels(chess, tree=WordTree(["K"], [-1], aliases=[["k"]])) == [["K", "K"]]


def test_evaluation_keeps_case_variants_distinct():
    chess = make_two_class_dataset("K", "k")
    image = chess.split("val")[0].path.name
    rows = [{"image": image, "box": box, "score": 0.9, "label": "k"} for box in BOXES[::-1]]
    saved = write_file("found.json", json.dumps(rows))
    assert score_detections(saved, chess).map50 == 0.5
    assert score_detections(saved, chess, classes=["k"]).map50 == 1
    assert score_detections(saved, chess, classes=["K"]).map50 == 0


def test_only_the_same_class_inherits_trained_weights():
    from yolo9000.model.weight_loading import match_labels

    both, one = WordTree.flat(["k", "K", "car"]), WordTree.flat(["Car", "K"])
    assert match_labels(both, one) == ([1, 2], [1, 0])
    assert match_labels(one, both) == ([0, 1], [2, 1])


def test_run_detects_and_evaluates_both_case_variants():
    write_file("set/data.yaml", "names: [K, k]\ntrain: train\nval: val")
    for name in ("train/1", "train/2", "val/3"):
        write_image(f"set/{name}.png", (64, 64), (int(name[-1]) * 60, 0, 0))
        write_file(f"set/{name}.txt", "0 0.25 0.5 0.3 0.6\n1 0.75 0.5 0.3 0.6")
    fit("set", model="nano", epochs=1, size=64, out="run", quiet=True)
    detector = load("run", engine="keras")
    assert detector.tree.labels == ("K", "k")
    assert set(detector.detect("set/val/3.png", score=0, classes=["k"]).labels) == {"k"}
    assert list(detector.evaluate("set").per_class) == ["K", "k"]
