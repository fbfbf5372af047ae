"""Fine-tune a pretrained YOLOv5n for a given time: ``yolov5n.py WEIGHTS DATA_YAML SECONDS OUT``.

It writes the test split's detections to ``OUT/detections.json``, and ``OUT/run.json``. The clock
starts at the first batch. YOLOv5 is GPL, so this script runs in an environment of its own, with
the `yolov5` package, and shares only files with the project.

The network, augmentation, loss, optimizer, EMA and hyperparameters are YOLOv5's. Its own loop
counts epochs, updates once in 64 images and warms up for 100 steps or more, which wastes a short
run. This one decays the learning rate by the clock, and updates after every batch.
"""

import json
import os
import shutil
import sys
import time
import warnings
from itertools import chain, repeat
from pathlib import Path

INPUT_SIZE = 320
BATCH = 16
MIN_WARMUP_STEPS = 20
THREADS = 2


def load_pretrained(weights: Path, classes: int):
    import torch
    from yolov5.models.yolo import Model
    from yolov5.utils.general import intersect_dicts

    source = torch.load(weights, map_location="cpu", weights_only=False)["model"].float()
    model = Model(source.yaml, nc=classes)
    model.load_state_dict(intersect_dicts(source.state_dict(), model.state_dict()), strict=False)
    return model


def load_hyperparameters(classes: int) -> dict:
    """YOLOv5's defaults, whose loss weights are stated for 80 classes at 640 px."""
    import yolov5
    from yolov5.utils.general import yaml_load

    hyp = yaml_load(Path(yolov5.__file__).parent / "data" / "hyps" / "hyp.scratch-low.yaml")
    return hyp | {"cls": hyp["cls"] * classes / 80, "obj": hyp["obj"] * (INPUT_SIZE / 640) ** 2}


def set_rates(optimizer, hyp: dict, warmed: float, elapsed: float) -> None:
    """`warmed` and `elapsed` are the fractions of the warm-up and of the run that have passed."""

    def interpolate_warm_up(start: float, end: float) -> float:
        return start + min(warmed, 1) * (end - start)

    rate = hyp["lr0"] * (1 - elapsed * (1 - hyp["lrf"]))
    biases = optimizer.param_groups[0]
    for group in optimizer.param_groups:
        group["lr"] = interpolate_warm_up(hyp["warmup_bias_lr"] if group is biases else 0, rate)
        group["momentum"] = interpolate_warm_up(hyp["warmup_momentum"], hyp["momentum"])


def fine_tune(model, images: Path, seconds: float):
    """Returns the model with its EMA weights, and the record of the run."""
    import torch
    from yolov5.utils.autoanchor import check_anchors
    from yolov5.utils.dataloaders import create_dataloader
    from yolov5.utils.loss import ComputeLoss
    from yolov5.utils.torch_utils import ModelEMA, smart_optimizer

    hyp = model.hyp = load_hyperparameters(model.yaml["nc"])
    loader, dataset = create_dataloader(
        str(images), INPUT_SIZE, BATCH, int(model.stride.max()), hyp=hyp, augment=True,
        cache="ram", shuffle=True, workers=0,
    )  # fmt: skip
    check_anchors(dataset, model, hyp["anchor_t"], INPUT_SIZE)
    optimizer = smart_optimizer(model, "SGD", hyp["lr0"], hyp["momentum"], hyp["weight_decay"])
    criterion, ema = ComputeLoss(model), ModelEMA(model)
    warmup = max(MIN_WARMUP_STEPS, hyp["warmup_epochs"] * len(loader))

    model.to(memory_format=torch.channels_last).train()  # quicker on a CPU
    started = time.perf_counter()
    for step, (pixels, targets, *_) in enumerate(chain.from_iterable(repeat(loader))):
        if (spent := time.perf_counter() - started) >= seconds:
            return ema.ema, {"seconds": spent, "steps": step, "epochs": step / len(loader)}
        set_rates(optimizer, hyp, step / warmup, spent / seconds)
        optimizer.zero_grad()
        pixels = pixels.contiguous(memory_format=torch.channels_last) / 255
        criterion(model(pixels), targets)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        ema.update(model)


def detect_images(model, images: Path, names: list[str]) -> list[dict]:
    from yolov5.models.common import AutoShape

    detector = AutoShape(model)
    # As YOLOv5 validates.
    detector.conf, detector.iou, detector.multi_label, detector.max_det = 0.001, 0.6, True, 300
    return [
        {"image": path.name, "box": box, "score": score, "label": names[int(label)]}
        for path in sorted(images.iterdir())
        for *box, score, label in detector(path, size=INPUT_SIZE).xyxy[0].tolist()
    ]


def main(weights: Path, data_yaml: Path, seconds: float, out: Path) -> None:
    config = out / "config"
    (config / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (config / "Arial.ttf").touch()  # or it may be downloaded, though nothing is drawn
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", HF_HUB_OFFLINE="1")
    os.environ.update(YOLO_CONFIG_DIR=str(config), YOLOV5_CONFIG_DIR=str(config))
    os.environ.update(OMP_NUM_THREADS=str(THREADS))
    warnings.simplefilter("ignore", FutureWarning)  # one for each image
    import torch
    from ultralytics import settings

    settings.update(sync=False)
    from yolov5.utils.general import init_seeds, yaml_load

    torch.set_num_threads(THREADS)
    init_seeds(0)
    data = yaml_load(data_yaml)
    # YOLOv5 writes a cache beside the labels, and may rewrite images, so it gets a copy.
    copy = out / "data"
    for file in filter(Path.is_file, data_yaml.parent.rglob("*")):
        target = copy / file.relative_to(data_yaml.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    model, record = fine_tune(
        load_pretrained(weights, len(data["names"])), copy / data["train"], seconds
    )
    detections = detect_images(model, copy / data["test"], data["names"])
    (out / "detections.json").write_text(json.dumps(detections))
    (out / "run.json").write_text(json.dumps(record))


if __name__ == "__main__":
    weights, data_yaml, seconds, out = sys.argv[1:]
    main(Path(weights), Path(data_yaml), float(seconds), Path(out).resolve())
