"""Which Keras backend and device will be used, found without importing Keras."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from yolo9000.errors import InputError

BACKENDS = ("torch", "tensorflow")
TORCH_DEVICE = "KERAS_TORCH_DEVICE"
_KERAS_DEFAULTS = {
    "floatx": "float32",
    "epsilon": 1e-07,
    "backend": "tensorflow",
    "image_data_format": "channels_last",
}


def get_requested_backend() -> str | None:
    """The backend that the user has named, in `KERAS_BACKEND` or else in `keras.json`.

    Keras writes that file by itself when it is first imported. Until it is edited, it names none.
    """
    if name := os.environ.get("KERAS_BACKEND"):
        return name
    try:
        text = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser().read_text()
        name = json.loads(text).get("backend")
    except (OSError, ValueError):  # Keras ignores a missing or damaged file too
        return None
    return None if text == json.dumps(_KERAS_DEFAULTS, indent=4) else name


def choose_backend() -> str:
    """The backend that Keras uses, or will use. Any but torch and TensorFlow is rejected."""
    if keras := sys.modules.get("keras"):
        name = str(keras.backend.backend())
    elif not (name := get_requested_backend() or ""):
        name = "tensorflow" if find_spec("tensorflow") else "torch"
        if name == "torch" and find_spec(name):
            os.environ["KERAS_BACKEND"] = name  # without it, importing Keras would fail
    if name not in BACKENDS:
        raise InputError(
            f"Keras's backend is {name!r}, which yolo9000 does not support. "
            "Set KERAS_BACKEND to torch or tensorflow before starting Python."
        )
    if not keras and not find_spec(name):
        raise InputError(
            f"Keras's backend is {name}, which is not installed. "
            f"Run `pip install {name}`, or set KERAS_BACKEND to a backend that you have."
        )
    return name


def disable_implicit_mps() -> None:
    """On a Mac, keep Keras on the CPU unless the user names a device, as MPS gives wrong gradients.

    Keras reads this variable when it is imported.
    """
    if sys.platform == "darwin" and "keras" not in sys.modules:
        os.environ.setdefault(TORCH_DEVICE, "cpu")


def check_training_device() -> None:
    """Reject MPS if Keras chose it by default, as it does when it is imported before yolo9000."""
    if "keras" not in sys.modules or choose_backend() != "torch":
        return
    on_mps = sys.modules["keras"].ops.zeros(()).device.type == "mps"
    if on_mps and not os.environ.get(TORCH_DEVICE, "").startswith("mps"):
        raise InputError(
            "Keras is on Apple's MPS, where torch's batch norm can crash or give wrong gradients. "
            f"Import yolo9000 before keras, or start Python with {TORCH_DEVICE}=cpu. "
            f"{TORCH_DEVICE}=mps trains on MPS regardless."
        )
