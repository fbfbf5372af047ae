"""A stub detector of red and green squares, its inputs, and running `detect` with it."""

import csv
import re
from pathlib import Path

import cv2
import numpy as np

from yolo9000 import Detector, WordTree
from yolo9000.cli import main
from yolo9000.data.grid import Grid, Scale
from yolo9000.data.spec import ModelSpec

SIDE = 20
GRID = Grid((Scale(8, ((SIDE, SIDE),)),))


class SquareEngine:
    """Outputs that decode to each blob of red or green, cut by the image's edge or not."""

    name, batch_pixels = "squares", 2**15
    run_crop_network = None

    def __init__(self, classes):
        self._kernel = np.float32(classes)[:, None]

    def filter_by_objectness(self, _):
        return self

    def get_class_weights(self):
        return [(self._kernel, np.zeros(self._kernel.shape[:2], np.float32))]

    def __call__(self, images):
        count, height, width, _ = images.shape
        raw = np.full((count, height // 8, width // 8, 5), -20, np.float32)
        features = np.zeros((*raw.shape[:3], 2), np.float32)
        for number, colour in np.ndindex(count, 2):
            mask = images[number, ..., colour] > 190
            for x, y, w, h, _ in cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]:
                cell, offset = np.divmod((np.array([x + w / 2, y + h / 2]) + 1e-3) / 8, 1)
                index = number, int(cell[1]), int(cell[0])
                raw[index] = *np.log(offset / (1 - offset)), *np.log([w / SIDE, h / SIDE]), 3
                features[(*index, colour)] = 20
        return [raw.reshape(count, -1, 5), features.reshape(count, -1, 2)]


def make_stub_detector(tree=None, classes=((1, 0), (0, 1))):
    spec = ModelSpec(
        tree or WordTree.flat(["=red", "green"]), GRID, (128, 96), image_size=(128, 96)
    )
    return Detector(spec, lambda: SquareEngine(classes), None)


def draw_squares(corners, size=(128, 96), colour=0):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for x, y in corners:
        pixels[y : y + SIDE, x : x + SIDE, colour] = 255
    return pixels


def write_video(path, codec, rate=10):
    video = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*codec), rate, (128, 96))
    for step in range(6):
        video.write(draw_squares([(8 + 16 * step, 32)])[..., ::-1].copy())
    video.release()
    return Path(path)


BLOOD = WordTree(["WBC", "monocyte", "basophil", "eosinophil", "RBC"], [-1, 0, 0, 0, -1])


def run_detect_command(monkeypatch, detector, *arguments):
    monkeypatch.setattr("yolo9000.inference.loading.load", lambda *_, **__: detector)
    return main(["detect", "model", *arguments])


def read_csv_rows(path):
    return list(csv.reader(Path(path).read_text("utf-8-sig").splitlines()))


def find_frames(content):
    """The offset of each JPEG in a Motion JPEG video."""
    return [match.start() for match in re.finditer(b"\xff\xd8\xff", content)]
