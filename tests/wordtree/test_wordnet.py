"""Building trees from WordNet."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.common import write_file, write_image
from yolo9000 import InputError, WordTree
from yolo9000.cli import main
from yolo9000.errors import InputWarning
from yolo9000.training.datasets import read_training_data
from yolo9000.training.settings import SourceSettings

pytestmark = pytest.mark.filterwarnings("ignore:WordNet has several senses")


@pytest.fixture
def wordnet(real_data, monkeypatch):
    import nltk

    monkeypatch.setenv("NLTK_DATA", str(real_data / "nltk_data"))
    monkeypatch.setattr(nltk.data, "path", [str(real_data / "nltk_data")])


def test_words_wnids_and_synset_names_resolve(wordnet):
    tree = WordTree.from_wordnet(["Norfolk terrier", "tabby", "n02691156", "dog.n.01"])
    assert tree.path("Norfolk terrier") == ["whole", "domestic animal", "dog", "Norfolk terrier"]
    assert tree.path("n02691156") == ["whole", "airplane"]
    assert len(tree) == 6


def test_word_order_does_not_change_the_tree(wordnet):
    words = [node.id for node in WordTree.load("coco").nodes if node.id]
    trees = [
        WordTree.from_wordnet(random.Random(seed).sample(words, len(words))) for seed in range(3)
    ]
    assert trees[0] == trees[1] == trees[2]


@pytest.mark.parametrize(
    ("word", "sense"), [("mouse", "n03793489"), ("crane", "n02012849"), ("TV", "n04405907")]
)
def test_ambiguous_words_show_their_senses(wordnet, word, sense):
    with pytest.raises(InputError, match=f"(?s)line 2: '{word}' has several senses.*{sense}"):
        WordTree.from_wordnet(write_file("words.txt", f"dog\n{word}"))
    assert WordTree.from_wordnet([f"{word} = {sense}"]).ids == (sense,)


def test_clear_sense_is_chosen_with_a_note(wordnet, capsys):
    with pytest.warns(InputWarning, match=r"'dog' is dog\.n\.01"):
        assert WordTree.from_wordnet(["dog"]).ids == ("n02084071",)
    assert main(["tree", "build", "dog"]) == 0
    assert "'dog' is dog.n.01 (n02084071)" in capsys.readouterr().err


def test_custom_parents_and_nodes_are_inserted(wordnet):
    tree = WordTree.from_wordnet(["band form < neutrophil", "Platelets < blood cell", "RBC"])
    assert tree.path("band form") == ["blood cell", "neutrophil", "band form"]
    assert tree.path("platelets") == ["blood cell", "Platelets"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dog\nblorp < flurb", "line 2: the parent 'flurb' is not a noun"),
        ("blorp < flurb\nflurb < blorp", r"line \d: the parent of .* makes a cycle"),
        ("dog < terrier", "line 1: the parent of 'dog' makes a cycle"),
        ("n00000001", "line 1: 'n00000001' is not a noun"),
    ],
)
def test_invalid_words_are_rejected(wordnet, text, message):
    with pytest.raises(InputError, match=message):
        WordTree.from_wordnet(write_file("words.txt", text))


def test_chosen_senses_and_parents_apply_to_a_datasets_classes(wordnet):
    for name in ("Gadwall", "Laysan_Albatross", "mouse", "mallard"):
        write_image(f"photos/{name}/1.png")
    words = ["Gadwall < duck", "laysan albatross < albatross", "mouse = mouse.n.01"]
    write_file("words.txt", "\n".join(words))
    for out, given in (("a.tree", words), ("b.tree", ["--from", "words.txt"])):
        assert main(["tree", "build", *given, "--classify", "photos", "--out", out]) == 0
        tree = WordTree.load(out)
        assert tree.children("n01846331") == ["Gadwall", "mallard"]
        assert tree.children("n02058221") == ["laysan albatross"]
        assert tree.ids[tree.index("mouse")] == "n02330245"


@pytest.mark.parametrize(
    ("words", "suggestion"),
    [
        (["albatross"], "albatross = albatross.n.02"),
        (["crane"], "crane = crane.n.04"),
        (["crane", "stork"], "crane = crane.n.05"),
        (["Laysan Albatross"], "Laysan Albatross < albatross.n.02"),
        (["002.Laysan_Albatross (male)"], "002.Laysan_Albatross (male) < albatross.n.02"),
        (["Lazuli Bunting", "Ivory Gull"], "Lazuli Bunting < bunting.n.02"),
        (["Red winged Blackbird"], "Red winged Blackbird = red-winged_blackbird.n.01"),
    ],
)
def test_suggestions_can_be_photographed_and_work_as_given(wordnet, words, suggestion):
    with pytest.raises(InputError, match=re.escape(f"'{suggestion}'")):
        WordTree.from_wordnet(labels=words)
    assert words[0] in WordTree.from_wordnet([suggestion], words).leaves()


def test_labels_that_differ_in_case_never_share_a_synset(wordnet):
    with pytest.raises(InputError, match="'Zebra' and 'zebra' are one word to WordNet"):
        WordTree.from_wordnet(labels=["Zebra", "zebra"])
    tree = WordTree.from_wordnet(["K < chessman", "k < chessman"], ["K", "k"])
    assert tree.children("chessman") == ["K", "k"]


def test_tree_is_built_from_dataset_labels(wordnet, real_data):
    smears = real_data / "smears"
    data = read_training_data(SourceSettings(smears / "boxes", smears / "subtypes", tree="wordnet"))
    assert data.tree.path("monocyte")[-3:] == ["blood cell", "WBC", "monocyte"]


def test_shipped_trees_match_builder_output(wordnet, real_data, pytestconfig):
    script = pytestconfig.rootpath / "scripts" / "make_trees.py"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    subprocess.run(
        [sys.executable, script, real_data / "darknet", "."], env=environment, check=True
    )
    for name in ("blood", "voc", "coco", "imagenet1k", "9k"):
        assert WordTree.load(f"{name}.tree") == WordTree.load(name)
    assert len(WordTree.load("imagenet1k")) == 1373
    assert WordTree.load("9k").path("mouse")[-2] == "electronic device"


@pytest.mark.parametrize("offline", ["1", "0"])
def test_wordnet_is_downloaded_lazily_unless_offline(real_data, offline):
    script = f"""
import nltk, pathlib, shutil, yolo9000
nltk.data.path.clear()
source = {str(real_data / "nltk_data")!r}
nltk.download = lambda name, directory, **_: shutil.copytree(source, directory)
print(yolo9000.WordTree.from_wordnet(["zebra"]).ids)"""
    environment = os.environ | {"YOLO9000_OFFLINE": offline, "YOLO9000_CACHE": str(Path.cwd())}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert ("n02391049" in result.stdout) == (offline == "0")
    assert ("nltk.downloader wordnet" in result.stderr) == (offline == "1")
    assert ("YOLO9000_OFFLINE forbids" in result.stderr) == (offline == "1")


def test_failed_download_of_wordnet_names_its_source_and_cause(monkeypatch):
    import nltk

    from yolo9000.wordtree.wordnet import _download_wordnet

    def raise_http_error(*_, **__):
        raise ValueError("Error loading wordnet: HTTP Error 403")

    monkeypatch.setenv("YOLO9000_OFFLINE", "0")
    monkeypatch.setattr(nltk, "download", raise_http_error)
    with pytest.raises(InputError, match=r"from https://\S+ failed .*HTTP Error 403"):
        _download_wordnet("nltk_data")
