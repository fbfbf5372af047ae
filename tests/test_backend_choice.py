"""Which backend the library and the command choose, and what they leave in the process."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

from support.common import run_python, write_file, write_image
from yolo9000 import InputError, backend_choice
from yolo9000.cli import main, runtime
from yolo9000.inference.engines import is_gpu_available

BOTH = ("torch", "tensorflow")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a process without Keras, with these packages and this text in keras.json."""

    def set_up(installed, config=None, **variables):
        monkeypatch.setattr(os, "environ", {"KERAS_HOME": str(tmp_path), **variables})
        for module in (backend_choice, runtime):
            monkeypatch.setattr(module, "find_spec", installed.__contains__)
            monkeypatch.setattr(module, "sys", SimpleNamespace(modules={}))
        if config is not None:
            write_file(tmp_path / "keras.json", config)

    return set_up


@pytest.mark.parametrize(
    ("installed", "config", "variables", "library", "command"),
    [
        (BOTH, None, {}, "tensorflow", "torch"),
        (BOTH, "damaged", {}, "tensorflow", "torch"),
        (BOTH, '{"backend": "torch"}', {}, "torch", "torch"),
        (BOTH, '{"backend": "tensorflow"}', {}, "tensorflow", "tensorflow"),
        (BOTH, '{"backend": "jax"}', {"KERAS_BACKEND": "torch"}, "torch", "torch"),
        (("tensorflow",), None, {}, "tensorflow", "tensorflow"),
    ],
)
def test_requested_backend_is_used(machine, installed, config, variables, library, command):
    machine(installed, config, **variables)
    before = dict(os.environ)
    assert backend_choice.choose_backend() == library
    assert os.environ == before
    runtime.prepare_backend()
    assert backend_choice.choose_backend() == command


def test_default_keras_config_is_not_a_request(machine, tmp_path):
    code = "import sys; sys.modules['tensorflow'] = None; import keras"  # quicker without it
    run_python("-c", code, KERAS_HOME=str(tmp_path), KERAS_BACKEND="torch")
    assert json.loads((tmp_path / "keras.json").read_text())["backend"] == "tensorflow"
    machine(("torch",))
    assert backend_choice.choose_backend() == os.environ["KERAS_BACKEND"] == "torch"


@pytest.mark.parametrize(
    ("config", "message"),
    [('{"backend": "jax"}', "'jax', which yolo9000 does not"), (None, "pip install torch")],
)
def test_unusable_backend_is_rejected(machine, config, message):
    machine((), config)
    with pytest.raises(InputError, match=message):
        backend_choice.choose_backend()


def test_jax_is_rejected_if_keras_is_already_imported(monkeypatch):
    on_jax = SimpleNamespace(backend=SimpleNamespace(backend=lambda: "jax"))
    monkeypatch.setitem(sys.modules, "keras", on_jax)
    with pytest.raises(InputError, match="'jax', which yolo9000 does not"):
        backend_choice.choose_backend()


@pytest.mark.parametrize(
    ("arguments", "on_gpu"),
    [
        (["few"], False),
        (["many"], True),
        (["few", "--tile"], True),
        (["few", "--engine=keras"], True),
    ],
)
def test_detect_hides_gpus_for_few_images(machine, monkeypatch, arguments, on_gpu):
    for number in range(runtime.MAX_CPU_IMAGES + 1):
        write_image(f"many/{number}.png", (8, 8))
    write_image("few/0.png", (8, 8))
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("yolo9000.model.backend.has_gpu", lambda: True)
    seen = []

    def load(*_, **__):
        seen.append(is_gpu_available())
        raise InputError("This is far enough.")

    monkeypatch.setattr("yolo9000.inference.loading.load", load)
    machine(())
    assert (main(["detect", *arguments]), seen) == (2, [on_gpu])


def test_explicitly_named_gpu_stays_visible(machine, monkeypatch):
    machine(())
    monkeypatch.setenv(backend_choice.TORCH_DEVICE, "cuda:1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    runtime.hide_gpus_for_few_images(1)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
