"""Damaged files give a result or an InputError, within a cap on time and memory."""

import json
import random
import re
import time
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

import yolo9000
from support.common import write_file, write_image
from support.darknet import write_darknet_files
from support.models import CFG
from yolo9000 import Dataset, InputError, WordTree

MAX_SECONDS, MAX_BYTES = 20, 300 * 2**20  # far above a valid file's cost: these catch blow-ups
ODD_WORDS = [
    *b"-1 0 1e999 nan 99999999999999999999 4000000 2.5".split(),
    *b"null [] {} \" ' < & \xff \x00 ? .. /".split(),
    *(b"", b"\n", b"\t", b",", b"x" * 300, "\u00b2".encode()),
]
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 100, "height": 50}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "iscrowd": 0}],
}
CORNERS = "<xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax>"
REGION = {"x": 20, "y": 20, "width": 30, "height": 10}
RESULT = {"original_width": 100, "value": REGION | {"rotation": 9, "rectanglelabels": ["cat"]}}
HIERARCHY = {"Subcategory": [{"LabelName": "a", "Subcategory": [{"LabelName": "b"}]}]}
FILES = {
    "set/a.xml": "<annotation><size><width>100</width></size><object><name>cat</name>"
    f"<bndbox>{CORNERS}</bndbox></object></annotation>",
    "set/a.txt": "0 0.5 0.5 0.2 0.4\n1 0.1 0.2 0.1 0.1\n",
    "set/data.yaml": "train: .\nnc: 2\nnames:\n  0: cat\n  1: dog\n",
    "set/obj.data": "classes = 2\ntrain = list.txt\nnames = obj.names\n",
    "set/coco.json": json.dumps(COCO),
    "set/boxes.csv": "image,label,xmin,ymin,xmax,ymax,split\n"
    "a.png,cat,1,2,30,40,train\na,dog,5,5,9,9,\n",
    "set/cvat.xml": '<annotations><image name="a.png" width="100"><box label="cat" xtl="1" ytl="2" '
    'xbr="30" ybr="40" rotation="9"/><polygon label="cat" points="1,2;9,9"/></image></annotations>',
    "set/a.json": json.dumps(
        {"shapes": [{"label": "cat", "points": [[9, 9], [5, 5]], "shape_type": "circle"}]}
    ),
    "set/createml.json": json.dumps(
        [{"image": "a.png", "annotations": [{"label": "cat", "coordinates": REGION}]}]
    ),
    "set/studio.json": json.dumps(
        [{"data": {"image": "a.png"}, "annotations": [{"result": [RESULT]}]}]
    ),
    "set/minimal.json": json.dumps(
        [{"image": "a.png", "id": 1, "box": [REGION], "pet": "cat", "annotation_id": 1}]
    ),
    "set/via.json": json.dumps(
        {"a": {"filename": "a.png", "regions": [{"shape_attributes": {"name": "rect"} | REGION}]}}
    ),
    "set/metadata.jsonl": json.dumps(
        {"file_name": "a.png", "objects": {"bbox": [[1, 2, 30, 40]], "category": [0]}}
    ),
    "set/annotations/a.txt": "1,2,30,40,1,4,0,0\n",
    "set/list.txt": "a.png 1,2,30,40,0 5,5,9,9,1\n",
    "set/labels.csv": 'image,label\na.png,"cat, dog"\n',
    "found.json": json.dumps(
        [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "score": 1}]
    ),
    "ours.tree": "animal [n1]\n  cat | puss\n  dog\n    pug\nplant\n",
    "darknet.tree": "n1 -1\nn2 -1\nn3 0\nn4 0\nn5 2\n",
    "hierarchy.json": json.dumps(HIERARCHY),
}


def generate_mutations(content, count):
    rng = random.Random(0)
    for _ in range(count):
        parts = re.findall(rb"[\w.]+|\W", content)
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(parts))
            parts[index] = rng.choice(
                [rng.choice(ODD_WORDS), rng.choice(ODD_WORDS), rng.choice(parts), parts[index] * 2]
            )
        yield b"".join(parts[: rng.choice([None] * 9 + [index])])


def assert_parses_or_raises(path, contents, read):
    read()  # the valid file must pass, or the damaged ones would prove nothing
    tracemalloc.start()
    try:
        for content in contents:
            write_file(path, content)
            print(content[:600])  # shown if the test fails
            started = time.process_time()
            with suppress(InputError):
                read()
            assert time.process_time() - started < MAX_SECONDS
        assert tracemalloc.get_traced_memory()[1] < MAX_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", FILES)
def test_label_and_tree_parsers_survive_mutations(name):
    write_image("set/a.png")
    if name.endswith((".yaml", ".data")):
        for other, text in {
            "a.txt": FILES["set/a.txt"],
            "list.txt": "a.png",
            "obj.names": "x\ny",
        }.items():
            write_file(f"set/{other}", text)
    readers = {
        "set/labels.csv": lambda: Dataset.load_image_labels(name),
        "found.json": lambda: yolo9000.score_detections(
            name, write_file("set/c.json", json.dumps(COCO)), protocol="coco"
        ).to_json(),
    }
    default = (
        (lambda: Dataset.load("set").check()) if "/" in name else lambda: str(WordTree.load(name))
    )
    assert_parses_or_raises(
        write_file(name, FILES[name]),
        generate_mutations(FILES[name].encode(), 200),
        readers.get(name, default),
    )


@pytest.mark.keras
@pytest.mark.parametrize("name", ["oracle.cfg", "oracle.weights"])
def test_darknet_parsers_survive_mutations(name):
    write_darknet_files(CFG)
    content = Path(name).read_bytes()
    damaged = generate_mutations(content, 120)
    if name.endswith("weights"):
        rng = random.Random(0)
        damaged = (
            rng.randbytes(n % 13) + content[n % 13 : rng.choice([None, n])] for n in range(40)
        )
    assert_parses_or_raises(name, damaged, lambda: yolo9000.load("oracle.weights", engine="keras"))
