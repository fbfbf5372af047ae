"""The scripts that the manual includes give the results of a plain detector."""

import json
import runpy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import uvicorn
from distributed import Client, LocalCluster
from PIL import Image

import yolo9000
from support.common import write_file

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
MODEL = Path(__file__).parent / "format2" / "model.onnx"


@pytest.fixture
def paths(tmp_path):
    """Squares at different positions, and a file that is no image."""
    for index in range(5):
        pixels = np.zeros((64, 64, 3), np.uint8)
        pixels[8 * index :, 20:36, index % 2][:16] = 255
        Image.fromarray(pixels).save(f"{index}.png")
    write_file("2.png", "text")
    return [str(tmp_path / f"{index}.png") for index in range(5)]


def test_dask_workers_give_the_rows_of_one_process(paths):
    example = runpy.run_path(str(EXAMPLES / "detect_with_dask.py"))
    detector = yolo9000.load(MODEL, precision="float32")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        table = example["detect_on_cluster"](client, detector, paths, 2)
        example["main"](MODEL, ".", "objects.csv", cluster.scheduler_address)
    assert table.equals(example["detect_in_files"](paths, detector))
    assert Path("objects.csv").read_text() == table.write_csv()
    assert table.filter(pl.col("error").is_not_null())["image"].to_list() == [paths[2]]
    boxes = table.filter(image=paths[3]).select("x0", "y0", "x1", "y1").rows()
    assert list(map(list, boxes)) == detector(paths[3]).xyxy.tolist() != []


@pytest.fixture
def post(monkeypatch):
    """A function that sends a request to the running service, and returns its status and JSON."""
    monkeypatch.setenv("MODEL", str(MODEL))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    app = runpy.run_path(str(EXAMPLES / "service.py"))["app"]
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()

        def send_request(body, query=""):
            with closing(HTTPConnection(*address, timeout=30)) as connection:
                connection.request("POST", f"/detect{query}", body)
                return (response := connection.getresponse()).status, json.load(response)

        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield send_request
        server.should_exit = True
        thread.join()


def test_service_answers_concurrent_requests_and_rejects_bad_ones(paths, post):
    detector, bodies = yolo9000.load(MODEL), [Path(path).read_bytes() for path in paths]
    with ThreadPoolExecutor(5) as pool:
        responses = list(pool.map(post, bodies))
    for index in (0, 1, 3, 4):
        assert (objects := detector(paths[index]).records())
        assert responses[index] == (200, {"size": [64, 64], "objects": objects})
    assert responses[2][0] == 422
    assert "Cannot read the image <4 bytes>" in responses[2][1]["detail"]
    assert post(bodies[0], "?score=1")[1]["objects"] == []
    assert post(bodies[0], "?score=2") == (
        422,
        {"detail": "score is 2.0. Give a number from 0 to 1."},
    )
    assert post(bytes(20 * 2**20 + 1))[0] == 413
