"""Shapes, statistics and augmentation, as they follow from the images."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import writers
from gradwire.data import SAMPLE
from gradwire.train.classification import common_shape, fit, survey

shapes = st.tuples(st.sampled_from([1, 3]), st.integers(1, 40), st.integers(1, 40))
dice = st.tuples(*[st.floats(0, 1, exclude_max=True)] * 3)
RNG = np.random.default_rng(0)
CLASSES = np.arange(300) % 3
BLOBS = RNG.integers(150, size=(300, 3, 4, 4), dtype="uint8").repeat(8, 2).repeat(8, 3)


@given(shapes, shapes, st.sampled_from(["none", "crop", "crop-flip"]), dice)
def test_any_image_fits_any_shape(given_shape, shape, augment, throws):
    fitted = fit(np.full(given_shape, 77, "uint8"), shape, augment, throws)
    assert (fitted.shape, fitted.dtype, set(fitted.ravel())) == (shape, np.uint8, {77})


def test_crops_move_by_an_eighth_and_flips_mirror():
    image = np.arange(256, dtype="uint8").reshape(1, 16, 16)
    assert np.array_equal(
        fit(image, image.shape, "crop", (0, 0.999, 0))[:, 2:, :-2], image[:, :-2, 2:]
    )
    assert np.array_equal(fit(image, image.shape, "crop-flip", (0.5, 0.5, 0)), image[..., ::-1])
    assert np.array_equal(fit(image, (1, 16, 8)), image[..., 4:12])


def test_the_shape_is_the_usual_one_or_a_square():
    assert common_shape([(1, 20, 30)] * 3 + [(3, 9, 9)], None) == (3, 20, 30)
    assert common_shape([(1, 20, 30), (1, 50, 40), (1, 60, 70)], None) == (1, 40, 40)
    assert common_shape([(3, 768, 1024)], None) == (3, 224, 224)
    assert common_shape([(3, 32, 32)], 48) == (3, 48, 48)


def tinted():
    return BLOBS + (100 * np.eye(3, dtype="uint8"))[CLASSES][..., None, None]


def coloured_shoes():
    """Fashion-MNIST's shoes all point one way."""
    dataset = writers.both_splits(SAMPLE)[0]
    return np.stack([dataset.pixels[i].repeat(3, 0) for i in range(300)]), dataset.labels[:300]


@pytest.mark.parametrize(
    ("make", "augment"),
    [
        (lambda: (tinted(), CLASSES), "crop-flip"),
        (coloured_shoes, "crop"),
        (lambda: (tinted()[:, :1], CLASSES), "none"),
        (lambda: (RNG.integers(256, size=BLOBS.shape, dtype="uint8"), CLASSES), "none"),
    ],
)
def test_augmentation_and_statistics_suit_the_images(make, augment):
    images, classes = make()
    found = survey(images, images.shape[1:], classes)
    assert found.augment == augment
    assert found.mean == pytest.approx(images.mean((0, 2, 3)))
    assert found.std == pytest.approx(images.std((0, 2, 3)))


@pytest.mark.parametrize("shape", [(1, 1, 60_000), (1, 60_000, 1)])
def test_a_thin_strip_takes_little_memory(shape):
    strip = (np.arange(60_000) // 400).astype("uint8").reshape(shape)
    tracemalloc.start()
    fitted = fit(strip, (3, 64, 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and fitted.shape == (3, 64, 64) and 74 <= fitted.min() <= fitted.max() <= 75
