"""Train Ultralytics YOLO11n from scratch and record its detections along the way.

Ultralytics is AGPL, so this script runs in an environment of its own and shares only files with
the project: ``python yolo11n.py DATA_YAML OUT cpu|cuda``. It writes ``OUT/curve.json``.
"""

import json
import os
import sys
import time
from pathlib import Path

EPOCHS = 100
SCORE_EVERY = 5
INPUT_SIZE = 320
THREADS = 2


def main(data_yaml: Path, out: Path, device: str) -> None:
    config = out / "config"
    (config / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (config / "Ultralytics" / "Arial.ttf").touch()  # or it is downloaded, though nothing is drawn
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(config), YOLO_AUTOINSTALL="0")
    if device == "cpu":
        os.environ["OMP_NUM_THREADS"] = str(THREADS)
    import torch
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    clock = {}

    def start(_trainer):
        if device == "cpu":
            torch.set_num_threads(THREADS)  # Ultralytics would leave one of the two cores idle
        clock[0] = time.perf_counter()

    def record_epoch_end(trainer):
        clock[trainer.epoch + 1] = time.perf_counter()

    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_start", start)
    model.add_callback("on_train_epoch_end", record_epoch_end)
    model.train(
        data=str(data_yaml), imgsz=INPUT_SIZE, epochs=EPOCHS, batch=16, nbs=16, flipud=0.5,
        device=device, pretrained=False, amp=device != "cpu", plots=False, val=False,
        cache="ram", save_period=1, project=str(out), name="train", exist_ok=True,
    )  # fmt: skip

    curve = []
    for epoch in range(SCORE_EVERY, EPOCHS + 1, SCORE_EVERY):
        checkpoint = YOLO(out / "train" / "weights" / f"epoch{epoch - 1}.pt")
        results = checkpoint.predict(
            data_yaml.parent / "images" / "test", imgsz=INPUT_SIZE, conf=0.001, verbose=False
        )
        rows = {Path(result.path).stem: result.boxes.data.tolist() for result in results}
        curve.append({"seconds": clock[epoch] - clock[0], "detections": rows})
    (out / "curve.json").write_text(json.dumps(curve))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3])
