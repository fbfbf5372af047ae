"""Builders of small inputs, and running Python in a subprocess."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yolo9000 import Dataset
from yolo9000.data.augment import View


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_image(path, size=(100, 50), colour="grey", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)
    return Path(path)


def load_labelled_boxes(source, split="train"):
    dataset = Dataset.load(source)
    return [
        (dataset.classes[label], box.round(3).tolist())
        for sample in dataset.split(split)
        for label, box in zip(sample.labels, sample.boxes, strict=True)
    ]


def make_view(boxes=(), labels=None, size=(64, 64), ignored=None, image_label=None, covers=None):
    return View(
        np.zeros((size[1], size[0], 3), np.uint8),
        np.array(boxes, float).reshape(-1, 4),
        np.array([0] * len(boxes) if labels is None else labels, int),
        np.array(ignored or [False] * len(boxes), bool),
        () if image_label is None else tuple(np.atleast_1d(image_label).tolist()),
        covers and frozenset(covers),
    )


def make_random_boxes(rng, count, size=(100, 100)):
    corners = np.sort(rng.uniform(0, 1, (count, 2, 2)), axis=1) * (np.array(size) - 2)
    return corners.reshape(-1, 4) + np.array([0, 0, 2, 2])


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout
