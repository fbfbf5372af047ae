"""One timed program of `inference.py`: `timing.py KIND MODEL INPUT_SIZE SCORE IMAGE...`.

For each line on its standard input it prints the median milliseconds from image to boxes.
Ultralytics is AGPL, so the peers have an environment of their own, and share only files with us.
"""

import math
import os
import sys
import time
from pathlib import Path
from statistics import median

import cv2
import numpy as np

NMS = 0.45
SECONDS = 1.5
MIN_CALLS = 5


def load_yolo9000(model: Path, size: int, score: float):
    import yolo9000

    detector = yolo9000.load(model)
    return lambda image: detector.detect(image, score=score)


def load_opencv(model: Path, size: int, score: float):
    network = cv2.dnn.readNetFromDarknet(str(model.with_suffix(".cfg")), str(model))
    outputs = network.getUnconnectedOutLayersNames()

    def detect(image):
        network.setInput(cv2.dnn.blobFromImage(image, 1 / 255, (size, size)))
        rows = np.concatenate(network.forward(outputs))
        rows = rows[rows[:, 4] > score]
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]).astype(float)
        scores, labels = rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
        return cv2.dnn.NMSBoxesBatched(boxes, scores, labels, score, NMS)

    return detect


def load_libreyolo(model: Path, size: int, score: float):
    import libreyolo
    from libreyolo.models.darknet.reader import load_darknet_weights_file

    network = getattr(libreyolo, f"LibreYOLO{model.stem[-1]}")(size="b", device="cpu")
    load_darknet_weights_file(network.model.net, model)
    network.model.eval()
    return lambda image: network.predict(image, conf=score, iou=NMS, imgsz=size)


def load_ultralytics(model: Path, size: int, score: float):
    """Untrained, so it finds nothing and spends no time on NMS."""
    import torch
    from ultralytics import YOLO, settings
    from ultralytics.nn.tasks import DetectionModel

    settings.update(sync=False)
    torch.save({"model": DetectionModel("yolo11n.yaml", nc=3, verbose=False)}, model)
    network = YOLO(model, task="detect")
    if model.stem == "openvino":  # at the shape that it letterboxes the first image to by itself
        sides = cv2.imread(images[0]).shape[:2]
        size = [32 * math.ceil(size * side / max(sides) / 32) for side in sides]
        network = YOLO(network.export(format="openvino", imgsz=size), task="detect")

    def detect(image):
        torch.set_num_threads(os.cpu_count())  # it would leave one of two cores idle
        return network.predict(image, imgsz=size, conf=score, verbose=False)

    return detect


kind, model, size, score, *images = sys.argv[1:]
sys.modules["openvino_telemetry"] = None
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(Path(model).parent))
answers, sys.stdout = sys.stdout, sys.stderr
detect = globals()[f"load_{kind}"](Path(model), int(size), float(score))
inputs = [np.load(image) if image.endswith(".npy") else image for image in images]
for _ in sys.stdin:
    times = []
    while sum(times) < SECONDS or len(times) < MIN_CALLS:
        started = time.perf_counter()
        detect(inputs[len(times) % len(inputs)])
        times.append(time.perf_counter() - started)
    print(1000 * median(times), file=answers, flush=True)
