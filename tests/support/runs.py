"""Acting on a training run at a given step, and interrupting it there."""

import signal

import keras
import pytest

import yolo9000


def make_step_callback(step, action):
    steps = iter(range(1, 10**6))
    return keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: next(steps) == step and action()
    )


def fit_until_signal(step, number=signal.SIGTERM, **options):
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        yolo9000.fit(
            callbacks=[make_step_callback(step, lambda: signal.raise_signal(number))], **options
        )
