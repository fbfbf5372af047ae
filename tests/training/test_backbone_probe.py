"""The linear probe that chooses between the pretrained backbones."""

import numpy as np
import pytest

from support.models import make_squares_dataset
from yolo9000.training import backbone_probe
from yolo9000.training.datasets import read_training_data
from yolo9000.training.model_selection import ModelSelection
from yolo9000.training.settings import Settings


def test_cross_validation_separates_signal_from_noise():
    labels, folds = np.arange(200) % 2, np.arange(200) // 40
    noise = np.random.default_rng(0).normal(size=(200, 50))
    assert backbone_probe.cross_validate_accuracy(noise + 2 * labels[:, None], labels, folds) == 1
    assert backbone_probe.cross_validate_accuracy(noise, labels, folds) == pytest.approx(
        0.5, abs=0.1
    )


@pytest.mark.parametrize(
    ("accuracies", "minutes", "expected"),
    [
        ({"dinov2": 0.6, "mobilenet": 0.57}, 5, "mobilenet"),
        ({"dinov2": 0.6, "mobilenet": 0.57}, 0.1, "dinov2"),
        ({"dinov2": 0.7, "mobilenet": 0.57}, 5, "dinov2"),
        ({"dinov2": 0.9, "mobilenet": 0.9}, 5, "dinov2"),
        ({}, 5, "dinov2"),
    ],
)
def test_mobilenet_needs_a_close_accuracy_and_unfreezing(
    monkeypatch, accuracies, minutes, expected
):
    monkeypatch.setattr(backbone_probe, "measure_backbone_accuracies", lambda _: accuracies)
    monkeypatch.setattr("yolo9000.training.time_budget.is_gpu_available", lambda: False)
    settings = Settings.from_options(data=make_squares_dataset(), size=288, minutes=minutes)
    arguments = settings.network, settings.length, read_training_data(settings.sources)
    assert (
        backbone_probe.probe_backbones(ModelSelection("dinov2", ""), *arguments).model == expected
    )
