"""Trains a small float classifier of drawn shapes, and fits it to an Ethos-U55.

The convolution's filters are fixed edge detectors. The last layer is solved by least squares on
features that the model itself computes.

Usage: python classify_shapes.py [FOLDER]
The folder, by default demo, gets the float model, its data and the fitted model.
"""

import sys
from pathlib import Path

import numpy as np

from delegate import Delegate, Session, fit
from delegate.testing import ModelBuilder

SIZE = 32
CLASSES = ["disc", "square", "triangle", "diamond"]


def draw(count, rng):
    """Noisy images of shapes of random size and place, and their labels."""
    labels = rng.integers(len(CLASSES), size=count)
    radius = rng.uniform(6, 10, (count, 1, 1))
    centre = rng.uniform(12, SIZE - 12, (2, count, 1, 1))
    y, x = (np.mgrid[:SIZE, :SIZE][:, np.newaxis] - centre) / radius
    outlines = [
        np.hypot(x, y),
        np.maximum(abs(x), abs(y)),
        np.maximum(y, 2 * abs(x) - y),
        abs(x) + abs(y),
    ]
    images = np.clip((1 - np.choose(labels[:, None, None], outlines)) * radius, 0, 1)
    images += rng.normal(0, 0.08, images.shape)
    return images[..., np.newaxis].astype(np.float32), labels


def features(builder):
    """How much of the outline faces each of 16 directions."""
    angles = np.linspace(0, 2 * np.pi, 16, endpoint=False)[:, None, None]
    y, x = np.mgrid[-2:3, -2:3]
    filters = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x**2 + y**2) / 4)
    image = builder.input("image", [None, SIZE, SIZE, 1])
    weights = filters[..., np.newaxis].astype(np.float32)
    bias = np.full(16, -4, np.float32)  # only strong edges get through
    edges = builder.op(
        "CONV_2D", image, weights, bias, padding="VALID", activation="RELU", name="edges"
    )
    return builder.op("MEAN", edges, [1, 2], name="directions")


def train(images, labels):
    builder = ModelBuilder()
    directions = features(builder)
    found = Session(builder.build(directions)).run(images)["directions"]
    design = np.column_stack([found, np.ones(len(found))])
    solution = np.linalg.lstsq(design, 8 * np.eye(len(CLASSES))[labels], rcond=1e-4)[0]
    weights, bias = solution[:-1].T.astype(np.float32), solution[-1].astype(np.float32)
    scores = builder.op("FULLY_CONNECTED", directions, weights, bias, name="scores")
    return builder.build(builder.op("SOFTMAX", scores, name="probabilities"))


def main(folder="demo"):
    (folder := Path(folder)).mkdir(exist_ok=True)
    model, calibration, test = (
        folder / n for n in ("shapes.tflite", "calibration.npy", "test.npz")
    )
    rng = np.random.default_rng(0)
    model.write_bytes(train(*draw(1000, rng)))
    np.save(calibration, draw(200, rng)[0])
    images, labels = draw(500, rng)
    np.savez(test, image=images, labels=labels)

    with Delegate("ethos-u55") as npu:
        fitted = fit(model, npu, calibration, data=test)
    print(fitted)
    fitted.save(folder / "shapes_int8.tflite")


if __name__ == "__main__":
    main(*sys.argv[1:])
