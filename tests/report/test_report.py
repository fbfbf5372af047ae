"""Drawn detections, and the text of the terminal and the report."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import yolo9000
from support.common import write_file, write_image
from yolo9000 import Dataset, Detections, WordTree
from yolo9000.report.drawing import draw_detections, get_class_colour
from yolo9000.report.tables import create_console, print_metrics

LABEL = r"<b>[/red]:cat:$\x$"


def test_labels_and_file_names_are_never_read_as_markup(capsys):
    image = write_image('<b>".png')
    dataset = Dataset.from_images([image], [[[0, 0, 9, 9], [20, 0, 29, 9]]], [[LABEL] * 2])
    records = [{"image": image.name, "label": LABEL, "box": [0, 0, 9, 9], "score": 0.9}]
    evaluation = yolo9000.score_detections(write_file("found.json", json.dumps(records)), dataset)
    yolo9000.write_report("report.html", LABEL, evaluation, [LABEL])
    page = Path("report.html").read_text()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;[/red]") == 4
    assert "&lt;b&gt;&quot;.png: 0 false positives, and 1 ground-truth box missed" in page
    print_metrics(create_console(), evaluation)
    assert LABEL in capsys.readouterr().out


def test_boxes_are_drawn_where_they_are_in_the_colour_of_their_class():
    detections = Detections(np.array([[100.0, 200, 300, 400]]), np.array([0.9]), ["b"], [[]])
    drawn = draw_detections(
        np.zeros((480, 640, 3), np.uint8), detections, WordTree.flat(["a", "b"])
    )
    assert drawn.getpixel((100, 300)) == drawn.getpixel((200, 400)) == get_class_colour(1)
    assert drawn.getpixel((200, 300)) == (0, 0, 0)
    assert len({get_class_colour(index) for index in range(80)}) == 80


def test_trees_and_drawing_import_no_unneeded_library():
    script = """
import sys, numpy, yolo9000
tree = yolo9000.WordTree.load("voc")
assert not {"nltk", "pandas", "polars", "matplotlib", "cv2", "keras"} & set(sys.modules)
from yolo9000.report.drawing import draw_boxes
draw_boxes(numpy.zeros((9, 9, 3), "uint8"), numpy.array([[1, 1, 5, 5]]), [0], ["cat"])
assert not {"matplotlib", "yolo9000.scoring", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
