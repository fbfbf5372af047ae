"""Fine-tuning on photos beside YOLOv5n: `photos.py PEER_PYTHON [WORK [PART ...]]`. About an hour.

PEER_PYTHON is the interpreter of an environment with `yolov5`, `ultralytics` and `openvino`.
Runs that are finished in the directory WORK are not repeated, so the parts can be run one by one.
"""

import json
import subprocess
import sys
from pathlib import Path

from common import (
    Targets,
    check_out_release,
    evaluate,
    format_maps,
    get_data_directory,
    make_work_directory,
    run_python,
    train,
)
from timing_rounds import compare_speeds
from yolo9000.data.images import read_image_size

SECONDS = 300
SPEEDUP = 5
SHORT_MINUTES = 0.5  # with start-up and the report, the process takes under a fifth of SECONDS
MAP = {"aquarium": 0.724, "vehicles": 0.807, "cards": 0.943}
peers, photos, targets = sys.argv[1], get_data_directory() / "photos", Targets()
work = Path(sys.argv[2]).resolve() if sys.argv[2:] else make_work_directory("photos")


def train_yolo9000(
    name: str, tested_on: Path, *options: object, environment: dict | None = None
) -> dict:
    if not (record := work / name / "benchmark.json").exists():
        run = train(work / name, *options, environment=environment)
        record.write_text(json.dumps(run | {"test": evaluate(work / name, tested_on, "test")}))
    run = json.loads(record.read_text())
    print(
        f"{name}: {run['model']} at {run['input_size']}, {run['steps']} steps, "
        f"{run['wall']:.0f} s, {run['peak_gb']:.2f} GB, "
        f"test {format_maps(run['test'])}",
        flush=True,
    )
    targets.check_at_most("  peak memory, GB", run["peak_gb"], 4)
    return run


def train_yolov5n(name: str) -> dict:
    if not (out := work / f"{name}-yolov5n").joinpath("run.json").exists():
        script, weights = (
            Path(__file__).parent / "peers/yolov5n.py",
            photos.parent / "weights/yolov5n.pt",
        )
        arguments = peers, script, weights, photos / name / "data.yaml", SECONDS, out
        subprocess.run(list(map(str, arguments)), check=True, capture_output=True)
    score = evaluate(out / "detections.json", photos / name, "test")
    print(
        f"{name}: YOLOv5n {(out / 'run.json').read_text()}, test {format_maps(score)}", flush=True
    )
    return score


def measure_default() -> None:
    for name, target in MAP.items():
        run = train_yolo9000(name, photos / name, "--data", photos / name)
        targets.check_at_least("  mAP50", run["test"]["map50"], target)
        targets.check_at_most("  seconds", run["wall"], SECONDS)


def measure_tightness() -> None:
    """mAP50-95 against release 0.3.0 and YOLOv5n, each trained for about the same time."""
    for name in MAP:
        options = photos / name, "--data", photos / name
        current = train_yolo9000(name, *options)["test"]["map50_95"]
        released = train_yolo9000(f"{name}-release", *options, environment=check_out_release())
        targets.check_at_least("  above 0.3.0", current - released["test"]["map50_95"], 0.05)
        targets.check_at_least("  times YOLOv5n's", current / train_yolov5n(name)["map50_95"], 1.5)


def measure_sooner() -> None:
    for name in MAP:
        run = train_yolo9000(
            f"{name}-short", photos / name, "--data", photos / name, "--minutes", SHORT_MINUTES
        )
        targets.check_at_least(
            "  mAP50 over YOLOv5n's", run["test"]["map50"] - train_yolov5n(name)["map50"], 0
        )
        targets.check_at_least("  times sooner", SECONDS / run["wall"], SPEEDUP)


def measure_mobilenet() -> None:
    for name in MAP:
        run = train_yolo9000(
            f"{name}-mobilenet", photos / name, "--data", photos / name, "--model=mobilenet"
        )
        targets.check_at_least(
            "  mAP50 over YOLOv5n's", run["test"]["map50"] - train_yolov5n(name)["map50"], 0.05
        )


def measure_speed() -> None:
    """On the aquarium's upright photos, which YOLO11n at 320 px takes as 256 x 320."""
    train_yolo9000(
        "aquarium-mobilenet",
        photos / "aquarium",
        "--data",
        photos / "aquarium",
        "--model=mobilenet",
    )
    run, small = work / "aquarium-mobilenet", work / "mobilenet-320.keras"
    if not small.exists():
        run_python("-m", "yolo9000", "export", run, small, "--size", "256x320")
    programs = {"mobilenet": ("yolo9000", small), "at its own size": ("yolo9000", run)}
    programs["YOLO11n's export"] = "ultralytics", work / "openvino.pt"
    images = sorted((photos / "aquarium" / "images" / "test").iterdir())
    images = [path for path in images if read_image_size(path) == (360, 480)]
    fast, _, peer = compare_speeds("  JPEG to boxes", programs, 320, 0.3, images, peers).values()
    targets.check_at_least("  times as fast", peer / fast, 2)


def measure_birds() -> None:
    directory = photos / "birds"
    options = (
        "--data",
        directory / "boxes",
        "--classify",
        directory / "species",
        "--tree",
        directory / "taxonomy.csv",
    )
    targets.check_at_least(
        "  species mAP50",
        train_yolo9000("birds", directory / "boxed-by-species", *options)["test"]["map50"],
        0.9,
    )


def measure_memory() -> None:
    """Ten times the images, for long enough to fill the cache."""
    source, large = photos / "aquarium", work / "ten-times"
    for file in (
        path for kind in ("images", "labels") for path in (source / kind).glob("[tv][ra]*/*")
    ):
        (directory := large / file.parent.relative_to(source)).mkdir(parents=True, exist_ok=True)
        for copy in range(10):
            if not (link := directory / f"{copy}-{file.name}").exists():
                link.symlink_to(file)
    (large / "data.yaml").write_bytes((source / "data.yaml").read_bytes())
    train_yolo9000("aquarium-ten-times", source, "--data", large, "--minutes", 5)


parts = {
    part.__name__.removeprefix("measure_"): part
    for part in (
        measure_default,
        measure_tightness,
        measure_sooner,
        measure_mobilenet,
        measure_speed,
        measure_birds,
        measure_memory,
    )
}
for part in sys.argv[3:] or parts:
    parts[part]()
targets.exit()
