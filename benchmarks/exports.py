"""What exports cost: `exports.py [MODEL...]`, by default base and a small Darknet model.

About 4 minutes. Each is written in the standard form and as the sparse graph, and run by this
library, by plain ONNX Runtime and by OpenCV. Add `litert` to time that too, on TensorFlow.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median

import cv2
import numpy as np

import yolo9000
from common import Targets, get_data_directory, make_work_directory, run_python
from timing_rounds import ROUNDS, compare_speeds
from yolo9000.export.yolo_output import CROP_COUNT
from yolo9000.optional import import_optional

data, work, targets = get_data_directory(), make_work_directory("exports"), Targets()
photo = data / "darknet" / "dog.jpg"
os.environ["YOLO9000_CACHE"] = str(work / "cache")


def export(model: object, name: str, *options: str, backend: str = "torch") -> Path:
    cost = run_python("-m", "yolo9000", "export", model, work / name, *options, backend=backend)
    print(f"{name}: {(work / name).stat().st_size / 1e6:.0f} MB, written in {cost['wall']:.1f} s")
    return work / name


def measure_milliseconds(function) -> float:
    moments = [(function(), time.perf_counter())[1] for _ in range(2 * ROUNDS)]
    return float(np.median(np.diff(moments))) * 1000


def on_onnxruntime(path: Path, images: np.ndarray) -> float:
    session = import_optional("onnxruntime").InferenceSession(path)
    inputs = {"images": images}
    for crops in session.get_inputs()[1:]:  # in a sparse graph of base
        inputs[crops.name] = np.zeros((CROP_COUNT, *crops.shape[1:]), np.float32)
    return measure_milliseconds(lambda: session.run(None, inputs))


def time_other_runtimes(standard: Path, sparse: Path) -> None:
    pixels = yolo9000.load(standard).preprocess(photo).pixels
    images, network = cv2.dnn.blobFromImage(pixels, 1 / 255), cv2.dnn.readNetFromONNX(standard)
    opencv = measure_milliseconds(lambda: (network.setInput(images), network.forward()))
    whole, alone = on_onnxruntime(standard, images), on_onnxruntime(sparse, pixels[None])
    print(f"  ONNX Runtime {whole:.1f} ms ({alone:.1f} without decoding), OpenCV {opencv:.1f} ms")


def time_startup(model: object) -> None:
    command = "-m", "yolo9000", "detect", model, photo, "--out", work / "drawn"
    first, *later = (run_python(*command)["wall"] for _ in range(1 + ROUNDS))
    print(f"{Path(model).name}: the first `detect` takes {first:.1f} s")
    targets.check_at_most("  later ones, seconds", median(later), 2)


models = [argument for argument in sys.argv[1:] if argument != "litert"]
for model in models or ["base", data / "weights" / "yolo-fastest-1.1-xl.weights"]:
    time_startup(model)
    stem = Path(model).stem
    files = {
        "standard": export(model, f"{stem}.onnx"),
        "sparse": export(model, f"{stem}-sparse.onnx", "--sparse"),
    }
    if "litert" in sys.argv:
        files["LiteRT"] = export(model, f"{stem}.tflite", backend="tensorflow")
    ms = compare_speeds(
        "  `detect`", {name: ("yolo9000", path) for name, path in files.items()}, 0, 0.3, [photo]
    )
    targets.check_at_most("  standard over sparse", ms["standard"] / ms["sparse"], 1.05)
    time_other_runtimes(files["standard"], files["sparse"])
targets.exit()
