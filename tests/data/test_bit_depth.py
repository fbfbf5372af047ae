"""A model that is trained on 16-bit images scales every image by one stored range."""

import numpy as np
import pytest
from PIL import Image

import yolo9000
from support import models
from support.common import write_file
from yolo9000.data.bit_depth import convert_to_8_bits, measure_intensity_range
from yolo9000.errors import InputWarning

COLD, WARM, HOT = 29_000, 30_000, 32_000


def make_frame(index, value):
    """A thermal frame with one square, and the square's corner."""
    frame, (x, y) = np.full((64, 64), COLD, np.uint16), (4 + index * 7 % 37, 4 + index * 11 % 41)
    frame[y : y + 16, x : x + 16] = value
    return frame, x, y


def test_range_covers_the_set_and_ignores_a_saturated_frame():
    frames = [make_frame(index, (WARM, HOT)[index % 2])[0][..., None] for index in range(99)]
    frames += [make_frame(0, 65_000)[0][..., None], np.zeros((8, 8, 3), np.uint8)]
    intensity_range = measure_intensity_range(frames)
    assert intensity_range == pytest.approx((COLD, COLD + 3000 * 256 / 255))
    assert [convert_to_8_bits(frame, intensity_range).max() for frame in frames[:2]] == [85, 255]
    assert measure_intensity_range(frames[-1:]) is None
    with pytest.warns(InputWarning, match="outside the intensity range"):
        convert_to_8_bits(frames[0] + 9000, intensity_range)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_classes_that_differ_only_in_temperature_are_learned(is_in_memory):
    images, boxes = [], []
    for index in range(40):
        frame, x, y = make_frame(index, (WARM, HOT)[index % 2])
        Image.fromarray(frame).save(path := write_file(f"set/{index}.png", b""))
        images.append(frame if is_in_memory else path)
        boxes.append([[x, y, x + 16, y + 16]])
    labels, splits = [[index % 2] for index in range(40)], ["train"] * 32 + ["val"] * 8
    data = yolo9000.Dataset.from_images(
        images, boxes, labels, classes=["warm", "hot"], splits=splits
    )
    yolo9000.fit(**models.make_fit_options(data=data, epochs=25, learning_rate=0.02, out="run"))
    detector = yolo9000.load("run")
    assert detector.spec.intensity_range[0] == pytest.approx(COLD)
    for label, value in (("warm", WARM), ("hot", HOT)):
        frame = make_frame(41, value)[0]
        Image.fromarray(frame).save("frame.tif")
        for source in (frame, Image.fromarray(frame), "frame.tif"):
            for detections in (
                detector.detect(source, score=0.05),
                detector.detect(source, score=0.05, tile=64),
                *detector.detect_each([source], score=0.05),
                yolo9000.Ensemble([detector]).detect(source, score=0.05),
            ):
                assert detections.labels[0] == label
