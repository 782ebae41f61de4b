import numpy as np

from jcomposer.data.vision.digits import read_digits

UCI_CLASS_COUNTS = np.array([178, 182, 177, 183, 181, 182, 181, 179, 174, 180])


def test_a_fifth_of_each_class_is_held_out():
    (_, train), (_, held_out) = read_digits(train=True), read_digits(train=False)
    np.testing.assert_array_equal(np.bincount(held_out), UCI_CLASS_COUNTS // 5)
    np.testing.assert_array_equal(np.bincount(train) + np.bincount(held_out), UCI_CLASS_COUNTS)


def test_no_image_is_in_both_splits():
    train, held_out = ({image.tobytes() for image in read_digits(split)[0]} for split in (True, False))
    assert not train & held_out


def test_images_are_upright_ink_counts():
    images, labels = read_digits(train=True)
    assert (images.shape, images.dtype, labels.dtype) == ((1442, 8, 8, 1), np.uint8, np.int32)
    assert (images.min(), images.max()) == (0, 16)
    assert (labels[0], images[0, 0, :, 0].tolist()) == (0, [0, 0, 5, 13, 9, 1, 0, 0])
