"""Augmentation, and the batches that a plan makes."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from support.common import make_view, write_file
from support.plans import build_batches, build_plan
from yolo9000.data.augment import DarknetAugmentation, WindowAugmentation
from yolo9000.training.plan import make_batches
from yolo9000.training.recipes import (
    compute_cosine_schedule,
    compute_darknet_schedule,
    compute_training_scales,
)


@pytest.mark.parametrize("augment", [DarknetAugmentation("all"), WindowAugmentation("all")])
@pytest.mark.parametrize("size", [(64, 64), (128, 96)])
def test_boxes_follow_their_pixels(augment, size):
    source = make_view([[20, 10, 50, 30]], size=(96, 64))
    source.pixels[10:30, 20:50] = 255
    kept = 0
    for seed in range(40):
        seen = augment(source, size, np.random.default_rng(seed))
        bright = seen.pixels.mean(axis=-1) > 0.93 * seen.pixels.mean(axis=-1).max()
        for x0, y0, x1, y1 in seen.boxes[~seen.ignored].round().astype(int):
            kept += 1
            inside = seen.pixels[y0 + 2 : y1 - 2, x0 + 2 : x1 - 2]
            assert not inside.size or inside.mean(axis=-1).min() > 120
            if x0 > 3 and y0 > 3:
                assert not bright[y0 - 3, x0:x1].any()
                assert not bright[y0:y1, x0 - 3].any()
    assert kept >= 30  # a crop may cut the box off, but seldom does


def test_box_that_wraps_around_the_edge_is_split():
    source, counts = make_view([[4, 8, 36, 40]]), set()
    source.pixels[8:40, 4:36] = 255
    only_shift = WindowAugmentation("none", zoom=1, stretch=1, centred=True, colour=0)
    for seed in range(60):
        seen = only_shift(source, (64, 64), np.random.default_rng(seed))
        white = (seen.pixels[..., 0] > 127).astype(np.uint8)
        x, y, width, height, area = cv2.connectedComponentsWithStats(white)[2][1:].T
        parts, fractions = np.column_stack([x, y, x + width, y + height]), area / 32**2
        matches = abs(parts[:, None] - seen.boxes).max(axis=-1) <= 1
        assert (matches.sum(axis=0) == 1).all()
        assert matches[fractions > 0.2].any(axis=1).all()  # only slivers may lose their box
        assert not matches[fractions > 0.38][:, seen.ignored].any()
        assert not matches[fractions < 0.32][:, ~seen.ignored].any()
        counts.add(len(seen.boxes))
    assert {1, 2, 3} <= counts


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_most_ground_truth_boxes_reach_the_targets(demo, recipe):
    batches = build_batches(recipe=recipe, size=96)
    drawn = sum(
        len(sample.boxes) for step in range(4) for sample in batches.source.get_samples(step)
    )
    counts = [batches[step].statistics for step in range(4)]
    assert sum(count.box_count - count.unassigned_box_count for count in counts) > 0.7 * drawn > 0


@pytest.mark.parametrize(("ratio", "expected"), [(1, 80), (4, 128), (0.1, 14)])
def test_batches_mix_at_the_given_ratio(demo, ratio, expected):
    batches = build_batches(label_ratio=ratio)
    steps = [batches.source.get_samples(step) for step in range(10)]
    assert {len(step) for step in steps} == {16}
    assert sum(bool(s.image_labels) for step in steps for s in step) == expected


def test_epoch_contains_every_boxed_image(demo):
    batches = build_batches()
    shown = {
        s.path
        for step in range(batches.source.sampler.steps_per_epoch)
        for s in batches.source.get_samples(step)
    }
    assert shown >= set((demo / "images" / "train").iterdir())


def test_batch_depends_only_on_seed_and_step(demo):
    streamed = build_batches().iterate_from(0)
    second = [next(streamed) for _ in range(2)][1].data[0]
    np.testing.assert_array_equal(build_batches(image_memory=0.01)[1].data[0], second)
    assert (build_batches(seed=1)[1].data[0] != second).any()


def test_paper_recipe_changes_scale_every_ten_steps(demo):
    assert compute_training_scales((416, 416)) == [(side, side) for side in range(320, 609, 32)]
    size_at = build_batches(recipe="paper", size=(256, 128)).get_view_size
    sizes = [{size_at(10 * turn + step) for step in range(10)} for turn in range(12)]
    assert all(len(size) == 1 for size in sizes)
    assert len(set.union(*sizes)) > 3


def test_schedules_have_known_values():
    factors = [compute_darknet_schedule(step / 80200) for step in (500, 1000, 39999, 40001, 60001)]
    assert factors == pytest.approx([0.5**4, 1, 1, 0.1, 0.01])
    assert compute_cosine_schedule(0) < 0.1 < 0.9 < compute_cosine_schedule(0.1)
    assert compute_cosine_schedule(1) == pytest.approx(0.01)


def test_label_rule_and_weights_override_the_recipe(demo):
    mixed = build_plan(recipe="paper", label_rule="ancestor", class_weights={"Round": 2, "ring": 5})
    assert mixed.recipe.loss == replace(build_plan(recipe="paper").recipe.loss, soft_choice=True)
    assert make_batches(mixed).source.encode.class_weights.tolist() == [1, 2, 2, 5, 2, 1]


@pytest.mark.parametrize(
    ("turns", "flips"),
    [(lambda rng: rng.integers(4), "all"), (lambda _: 0, "mirror"), (lambda _: 1, "none")],
)
def test_flips_are_used_only_where_objects_are_symmetric_under_them(turns, flips):
    rng = np.random.default_rng(0)
    for number in range(120):
        image = Image.fromarray(rng.integers(200, 256, (64, 64, 3), np.uint8))
        ImageDraw.Draw(image).polygon([(31.5, 12), (51, 51), (12, 51)], "black")
        image.rotate(90 * turns(rng)).save(write_file(f"set/{number}.png", b""))
        write_file(f"set/{number}.txt", "0 .5 .5 .625 .625")
    assert build_batches("set").source.augment.flips == flips
