import gc
import os
from pathlib import Path

import pytest

from support.common import skip_or_fail
from yolo9000.cli.runtime import configure_allocator, prepare_backend

pytest.register_assert_rewrite("support.exports")
prepare_backend()
REAL_DATA = os.environ.get("YOLO9000_DATA")


def pytest_collection_finish():
    gc.freeze()  # otherwise each full collection visits all of the backend's objects


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Each test and its fixtures get the same initial weights in every run."""
    import keras  # only once the backend is chosen

    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _isolated_environment(tmp_path_factory):
    """No test downloads anything, or touches the user's cache or working directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO9000_OFFLINE", "1")
        patch.setenv("YOLO9000_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("YOLO9000_DATA", raising=False)
        yield


@pytest.fixture(autouse=True)
def _isolated_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_neck(monkeypatch):
    """One block at each stride. TensorFlow's time to trace a step grows with the variables."""
    monkeypatch.setattr("yolo9000.model.networks._NECK_LEVELS", {8: (16, 1, 3), 16: (16, 1, 5)})


@pytest.fixture(scope="module")
def hub():
    """Lets a file's tests download the pretrained backbones, once, into the hub's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO9000_OFFLINE", "0")
        yield


@pytest.fixture(scope="session")
def real_data(pytestconfig):
    directory = pytestconfig.invocation_params.dir / Path(REAL_DATA or "")
    if not REAL_DATA or not (directory / "smears").is_dir():
        skip_or_fail("YOLO9000_DATA does not name the directory of real test data")
    return directory


@pytest.fixture(scope="session")
def demo(_isolated_environment):
    from yolo9000.data.known import fetch

    return fetch("demo")


@pytest.fixture(scope="session")
def demo_run(demo, tmp_path_factory):
    """A short joint run, shared by the tests that need a model that has learned something."""
    import yolo9000

    out = tmp_path_factory.mktemp("run")
    # With fewer steps or pixels, many seeds end before discs are told from rotated squares.
    with configure_allocator():
        return yolo9000.fit("demo", epochs=20, size=128, out=out, quiet=True)
