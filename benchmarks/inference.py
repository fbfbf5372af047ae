"""Speed against peers, and the mAP it costs: `inference.py PEER_PYTHON BCCD_RUN`. About 8 minutes.

PEER_PYTHON is the interpreter of an environment with `ultralytics`, `openvino` and `libreyolo`.
BCCD_RUN is the directory that `yolo9000 train` made. The timed programs alternate, each in its own
process.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import yolo9000
from common import Targets, format_maps, get_data_directory, make_work_directory, run_python
from timing_rounds import ROUNDS, compare_speeds
from yolo9000.data.images import read_image
from yolo9000.export import quantization

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.darknet import write_darknet_files

peers, bccd_run = sys.argv[1], Path(sys.argv[2])
data, work, targets = get_data_directory(), make_work_directory("inference"), Targets()
os.environ["YOLO9000_CACHE"] = str(work / "cache")


def sample_calibration_set(dataset: yolo9000.Dataset, step: int) -> yolo9000.Dataset:
    (samples,) = dataset.splits.values()
    return replace(dataset, splits={"train": samples[::step], "val": samples[:1]})


def measure_darknet_speed() -> None:
    np.save(photo := work / "photo.npy", read_image(data / "darknet" / "dog.jpg"))
    quantization.MAX_METRIC_DROP = 1  # all layers in int8: the mAP of generated weights is noise
    has_bfloat16 = "_bf16" in Path("/proc/cpuinfo").read_text()
    for name in ("yolov2", "yolov3"):
        write_darknet_files(
            (data / "darknet" / f"{name}.cfg").read_text(), work / name, size=(416, 416)
        )
        weights, quantised = work / f"{name}.weights", work / f"{name}.xml"
        yolo9000.load(weights, names="coco").export(
            quantised, int8=sample_calibration_set(coco, 10)
        )
        programs = {"ours": ("yolo9000", weights), "int8": ("yolo9000", quantised)}
        programs["libreyolo"] = "libreyolo", weights
        # The weights are generated, so the score is set where nothing passes.
        ms = compare_speeds(
            name, programs | {"OpenCV": ("opencv", weights)}, 416, 1, [photo], peers
        )
        targets.check_at_least(
            "  over OpenCV", ms["OpenCV"] / ms["ours"], 1.7 if has_bfloat16 else 1
        )
        targets.check_at_least("  int8 over OpenCV", ms["OpenCV"] / ms["int8"], 3)
    weights = data / "weights" / "yolo-fastest-1.1-xl.weights"
    programs = {"ours": ("yolo9000", weights), "OpenCV": ("opencv", weights)}
    ms = compare_speeds(weights.stem, programs, 320, 0.3, [photo])
    targets.check_at_least("  over OpenCV", ms["OpenCV"] / ms["ours"], 3)


def measure_bccd_speed() -> None:
    programs = {
        "ours": ("yolo9000", bccd_run),
        "YOLO11n": ("ultralytics", work / "torch.pt"),
        "its OpenVINO export": ("ultralytics", work / "openvino.pt"),
    }
    ms = compare_speeds("BCCD, JPEG to boxes", programs, 320, 0.3, smears, peers)
    targets.check_at_least("  over YOLO11n", ms["YOLO11n"] / ms["ours"], 4)
    targets.check_at_least("  over its export", ms["its OpenVINO export"] / ms["ours"], 2)


def measure_accuracy() -> None:
    voc = yolo9000.Dataset.load(data / "voc100" / "gts" / "pascalvoc_format")
    for model, names, dataset, calibrate_on in [
        (bccd_run, None, bccd, bccd),
        (
            data / "weights" / "tiny-yolov2-trial3.weights",
            "voc",
            voc,
            sample_calibration_set(voc, 2),
        ),
        (
            data / "weights" / "yolo-fastest-1.1-xl.weights",
            "coco",
            coco,
            sample_calibration_set(coco, 2),
        ),
    ]:
        plain = yolo9000.load(model, names=names, engine="keras")
        plain.export(int8 := work / f"int8-{model.stem}.xml", int8=calibrate_on)
        detectors = plain, yolo9000.load(model, names=names), yolo9000.load(int8)
        exact, fast, small = (detector.evaluate(dataset) for detector in detectors)
        for name, scores in {"in Keras": exact, "by default": fast, "in int8": small}.items():
            print(f"{model.stem} {name}: {format_maps(scores)}")
        targets.check_at_most("  mAP50 lost by default", exact.map50 - fast.map50, 0.005)
        targets.check_at_most("  mAP50 lost with int8", exact.map50 - small.map50, 0.01)


def measure_commands() -> None:
    """This goes first, as a child's peak memory starts at its parent's."""
    run_python("-m", "yolo9000", "export", bccd_run, exported := work / "bccd.onnx")
    detect = "-m", "yolo9000", "detect", exported
    runs = [run_python(*detect, smears[0], "--out", work / "drawn") for _ in range(ROUNDS)]
    targets.check_at_most("`detect` on one image, seconds", median(run["wall"] for run in runs), 1)
    costs = []
    for count in (1000, 10_000):
        (directory := work / str(count)).mkdir()
        for number in range(count):
            (directory / f"{number}.jpg").symlink_to(smears[number % len(smears)])
        costs.append(cost := run_python(*detect, directory, "--json", work / "found.json"))
        print(f"{count} images: {cost['wall']:.1f} s, {cost['peak_gb']:.3f} GB")
    for key, limit in (("wall", 10), ("peak_gb", 1.1)):
        targets.check_at_most(f"  {key}, 10,000 over 1,000", costs[1][key] / costs[0][key], limit)


bccd, coco = yolo9000.Dataset.load("bccd"), yolo9000.Dataset.load(data / "coco50")
smears = [sample.path for sample in bccd.split("test")]
parts = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_commands, measure_bccd_speed, measure_accuracy, measure_darknet_speed)
}
for name in sys.argv[3:] or parts:
    parts[name]()
targets.exit()
