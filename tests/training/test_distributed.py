"""Two real processes on loopback. Run as a script, this is one of them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import yolo9000
from support import models
from support.plans import build_plan
from yolo9000.backend_choice import choose_backend
from yolo9000.cli.runtime import prepare_backend
from yolo9000.training.plan import make_batches


def make_joint_options(directory, **changes):
    squares = models.make_squares_dataset(40)
    images = [sample.image for sample in models.make_squares_dataset(60).split("train")[32:]]
    labelled = yolo9000.Dataset.from_images(images, labels=["red", "green"] * 10)
    return (
        models.make_fit_options(
            directory, data=squares, classify=labelled, batch=8, label_ratio=0.5, learning_rate=0.02
        )
        | changes
    )


def test_processes_sample_disjoint_images():
    plans = [build_plan(rank=rank, processes=2, **models.make_fit_options()) for rank in (0, 1)]
    batches = list(map(make_batches, plans))
    drawn = [
        sample.path
        for loader in batches
        for step in range(4)
        for sample in loader.source.get_samples(step)
    ]
    assert (len(drawn), len(set(drawn)), plans[1].steps) == (16, 16, 24)


def skip_figures(patch):
    patch.setattr("yolo9000.training.summary.build_report_figures", lambda *_: [])
    patch.setattr("yolo9000.report.html._render_metrics", lambda _: [])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.keras
def test_two_processes_keep_equal_weights_and_match_one(monkeypatch):
    skip_figures(monkeypatch)
    script = [__file__, "here"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that the script finds `support`
    if choose_backend() == "torch":
        launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
        commands = [
            ([*launch, f"--master-port={find_free_port()}", *script], {"GLOO_SOCKET_IFNAME": "lo"})
        ]
    else:
        cluster = {"worker": [f"127.0.0.1:{find_free_port()}" for _ in range(2)]}
        configs = ({"cluster": cluster, "task": {"type": "worker", "index": n}} for n in range(2))
        commands = [(script, {"TF_CONFIG": json.dumps(config)}) for config in configs]
    processes = [
        subprocess.Popen([sys.executable, *c], env=environment | overrides)
        for c, overrides in commands
    ]
    try:
        alone = yolo9000.fit(**make_joint_options(Path(), epochs=40)).metrics  # while they start
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate() if len(processes) == 1 else process.kill()

    for limit in ("epochs", "minutes"):
        first, second = (np.load(f"rank-{rank}/{limit}.npy") for rank in (0, 1))
        np.testing.assert_array_equal(first, second)
    assert not Path("rank-1/run-epochs").exists()
    assert [Path(f"rank-{rank}/chosen").read_text() for rank in (0, 1)] == ["dinov2"] * 2
    together = json.loads(Path("rank-0/run-epochs/metrics.json").read_text())
    assert together["steps"] == alone["steps"]
    assert 0.8 < together["map50"] == pytest.approx(alone["map50"], abs=0.1)


def test_more_processes_than_gpus_are_rejected(monkeypatch):
    from yolo9000.model import distributed

    if choose_backend() != "torch":
        pytest.skip("only torchrun starts a process for each GPU")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr(distributed, "get_device", lambda: "cuda:0")
    with pytest.raises(yolo9000.InputError, match="--nproc-per-node 1"):
        distributed.connect()


if __name__ == "__main__":
    prepare_backend()
    from yolo9000.training import run
    from yolo9000.training.settings import Settings

    process = run.get_distributed_context(choose_backend())
    rank_directory = Path(f"rank-{process.rank}")
    import keras

    skip_figures(pytest.MonkeyPatch())

    for limit, amount in (("epochs", 40), ("minutes", 0.03)):

        class SaveWeights(keras.callbacks.Callback):
            path = rank_directory / f"{limit}.npy"

            def on_train_end(self, logs=None):
                steps = self.model.optimizer.iterations.numpy()
                np.save(
                    self.path, np.concatenate([[steps], *map(np.ravel, self.model.get_weights())])
                )

        options = make_joint_options(
            rank_directory, out=rank_directory / f"run-{limit}", **{"epochs": None, limit: amount}
        )
        yolo9000.fit(**options, callbacks=[SaveWeights()])

    run.choose_model = lambda *_: run.ModelSelection(["dinov2", "mobilenet"][process.rank], "")
    run.probe_backbones = lambda choice, *_: choice
    (rank_directory / "chosen").write_text(
        run._choose_model(Settings(), None, {}, True, process).model
    )
