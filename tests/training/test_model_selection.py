"""What a run chooses when the user does not: its model, input size and length."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support.plans import build_plan, load_training_data
from yolo9000 import Dataset
from yolo9000.data.sample import Sample
from yolo9000.data.statistics import choose_photo_size
from yolo9000.downloads import HubModel
from yolo9000.presets import PRESETS
from yolo9000.training import time_budget
from yolo9000.training.progress import TrainingBudget
from yolo9000.training.recipes import PRETRAINED_RECIPE
from yolo9000.training.run import Process, _choose_model
from yolo9000.training.settings import LengthSettings, Settings


def run_model_selection(data, bare=False, earlier=None, **options):
    settings, record = Settings.from_options(data=data, **options), {"chosen_model": earlier}
    return _choose_model(settings, load_training_data(data), record, not bare, Process())


def make_noise_dataset(count=12, side=40):
    """Images that share neither colours nor patterns."""
    rng = np.random.default_rng(0)
    images = (rng.random((count, 1, 1, 3)) * 200 + rng.random((count, 256, 256, 3)) * 50).astype(
        "u1"
    )
    boxes = [[[100, 100, 100 + side, 100 + side]]] * count
    return Dataset.from_images(images, boxes, [[n % 2] for n in range(count)], classes=["a", "b"])


@pytest.fixture
def cached(monkeypatch):
    monkeypatch.setattr(HubModel, "fetch", lambda self: Path())


@pytest.mark.usefixtures("cached")
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("bccd", "nano"),
        ("smears/boxes", "nano"),
        ("photos/birds/boxes", "dinov2"),
    ],
)
def test_microscope_images_select_nano_and_photos_dinov2(real_data, name, model):
    assert run_model_selection(data=real_data / name).model == model


@pytest.mark.usefixtures("cached")
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({}, "dinov2"),
        ({"data": make_noise_dataset(side=4)}, "mobilenet"),
        ({"minutes": 0.1}, "mobilenet"),
        ({"recipe": "paper"}, "nano"),
        ({"width": 0.5}, "nano"),
        ({"bare": True}, "nano"),
        ({"earlier": "nano"}, "nano"),
        ({"model": "yolov2"}, None),
    ],
)
def test_model_selection_uses_object_size_time_and_options(options, model):
    choice = run_model_selection(**{"data": make_noise_dataset()} | options)
    assert (choice and choice.model) == model


def test_missing_backbone_falls_back_to_nano_with_a_notice(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    choice = run_model_selection(data=make_noise_dataset())
    assert choice.model == "nano"
    assert "facebook/dinov2-small is not cached, and YOLO9000_OFFLINE" in choice.problem


def test_input_size_follows_object_size_and_aspect_ratio():
    def choose_size(side, image=(1600, 900), largest=768):
        boxes = np.array([[0, 0, side * image[0], side * image[1]]])
        sample = Sample(Path(), image, boxes, np.array([0]))
        return choose_photo_size([sample], PRESETS["dinov2"], largest)

    assert choose_size(1 / 10) == (640, 352)  # 48 px in a square of 480 px
    assert choose_size(1 / 12, (900, 900), largest=320) == (320, 320)
    assert choose_size(1 / 2, (900, 900)) == (384, 384)
    assert choose_size(1 / 50, (200, 200)) == (256, 256)  # enlarging adds no detail


@pytest.mark.parametrize(("model", "seconds"), [("dinov2", 60), ("dinov2", 240), ("mobilenet", 45)])
def test_input_size_is_limited_by_time_budget(monkeypatch, model, seconds):
    monkeypatch.setattr(time_budget.statistics, "choose_photo_size", lambda _, __, largest: largest)
    data = load_training_data(make_noise_dataset())
    data = replace(data, boxed_sources=[data.boxed[np.zeros(500, int)]])
    side, cost = (
        time_budget.choose_budgeted_input_size(PRESETS[model], data, seconds),
        PRESETS[model].pretrained.view,
    )
    allowed = time_budget.ASSUMED_CORE_COUNT * time_budget.VIEW_FRACTION * seconds / 500
    assert (
        cost.estimate_seconds((side, side)) <= allowed < cost.estimate_seconds((side + 8, side + 8))
    )


@pytest.mark.parametrize(("object_side", "expected"), [(40, 424), (8, 512), (2, 528)])
def test_small_objects_get_more_of_the_time_budget(monkeypatch, object_side, expected):
    """8 of 256 px span 16 px in an input of 512 px. 424 and 528 px take 39% and 74% of the run."""
    monkeypatch.setattr(time_budget.statistics, "choose_photo_size", lambda _, __, largest: largest)
    data = load_training_data(make_noise_dataset(side=object_side))
    data = replace(data, boxed_sources=[data.boxed[np.zeros(500, int)]])
    assert time_budget.choose_budgeted_input_size(PRESETS["dinov2"], data, 258) == expected


def test_default_time_limit_scales_with_dataset_size():
    data = load_training_data(make_noise_dataset())

    def compute_minutes(count, **length):
        sized = replace(data, boxed_sources=[data.boxed[np.zeros(count, int)]])
        return (
            time_budget.compute_time_limit(LengthSettings(**length), PRETRAINED_RECIPE, sized) / 60
        )

    assert compute_minutes(10) == compute_minutes(1000) == PRETRAINED_RECIPE.minutes < 5
    assert compute_minutes(9000) == pytest.approx(3 * PRETRAINED_RECIPE.minutes)
    assert compute_minutes(9000, minutes=2) == 2


@pytest.mark.usefixtures("cached")
def test_default_time_limit_does_not_cut_a_joint_run_short(demo):
    plan = build_plan()
    budget = TrainingBudget(plan.steps, plan.seconds, plan.min_steps)
    budget.set_state(2 * plan.seconds, 0, 0)
    assert [budget.compute_progress(plan.min_steps // n) for n in (2, 1)] == [0.5, 1]
    assert (
        build_plan(minutes=3).min_steps
        == build_plan(make_noise_dataset(), model="nano").min_steps
        == 0
    )


def test_backbone_is_unfrozen_only_if_time_allows():
    data = load_training_data(make_noise_dataset())

    def compute_fraction(model, minutes, layers="all"):
        return time_budget.compute_frozen_fraction(
            PRESETS[model], layers, data, (320, 320), 60 * minutes, None
        )

    assert (
        compute_fraction("dinov2", 60)
        == compute_fraction("mobilenet", 2)
        == compute_fraction("dinov2", 600, layers="head")
        == 1
    )
    assert (
        compute_fraction("dinov2", 600)
        == compute_fraction("mobilenet", 4)
        == time_budget.FROZEN_FRACTION
    )
    assert compute_fraction("nano", 4) == 0
    assert [
        stage.inputs
        for stage in build_plan(make_noise_dataset(), model="dinov2", recipe="paper").stages
    ] == ["images"]
