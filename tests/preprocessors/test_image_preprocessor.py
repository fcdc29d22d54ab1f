import colorsys
import io

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from matplotlib import cbook
from PIL import Image

from t2r import ModeKeys, T2RError
from t2r.data import DefaultRecordInputGenerator, RecordWriter, fit_statistics
from t2r.graphs.inspection import get_op_types
from t2r.preprocessors import (
    ChainedPreprocessor,
    ImagePreprocessor,
    Normalize,
    TPUPreprocessorWrapper,
)
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.preprocessors.image_steps import (
    CenterCrop,
    DepthNoise,
    GaussianNoise,
    RandomBrightness,
    RandomContrast,
    RandomCrop,
    RandomFlip,
    RandomHue,
    RandomSaturation,
    Resize,
)
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.specs import make_random_numpy

TRAIN, EVAL, PREDICT = ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT
PHOTO = np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((320, 256)))
# The first two channels of each pixel are its row and column.
COORDINATES = np.stack([*np.mgrid[:12, :16], np.zeros((12, 16))], -1).astype(np.uint8)
MID_TONES = np.random.default_rng(0).integers(100, 150, (4, 4, 3), np.uint8)
GEOMETRY_STEPS = {
    "crop": [RandomCrop((230, 237))],
    "crop_resize": [RandomCrop(236), Resize(48)],
    "resize": [Resize((30, 37))],
    "crop_resize_crop": [CenterCrop(250), Resize(110), RandomCrop(96)],
}


def create_preprocessor(spec, steps, source_size=None, **options):
    return ImagePreprocessor(
        lambda _: {"image": spec}, steps=steps, source_size=source_size, **options
    )


def preprocess_images(preprocessor, images, mode=TRAIN, seed=(0, 1)):
    features, _ = preprocessor.preprocess({"image": images}, None, mode, seed)
    return features.image.numpy()


def encode_images(preprocessor, images, image_format):
    encoded_images = []
    for image in images:
        Image.fromarray(image).save(file := io.BytesIO(), image_format, quality=95)
        encoded_images.append(file.getvalue())
    return EncodedImages(
        tf.constant(encoded_images), preprocessor.get_in_feature_specification(TRAIN).image
    )


def augment_mid_tones(*steps):
    return preprocess_images(create_preprocessor(Spec((4, 4, 3)), steps), MID_TONES[None])[0]


def convert_to_yiq(image):
    """Returns the luma and the complex chroma of each pixel."""
    luma, in_phase, quadrature = np.transpose(
        [colorsys.rgb_to_yiq(*pixel) for pixel in image.reshape(-1, 3)]
    )
    return luma, in_phase + 1j * quadrature


@pytest.fixture(scope="module")
def cropper():
    return create_preprocessor(Spec((10, 13, 3), tf.uint8), [RandomCrop((10, 13))], (12, 16))


@pytest.fixture(scope="module")
def crops(cropper):
    return preprocess_images(cropper, np.stack([COORDINATES] * 200))


def test_random_crop_covers_every_origin(crops):
    assert {tuple(crop[0, 0, :2]) for crop in crops} == set(np.ndindex(3, 4))


def test_random_crop_is_contiguous(crops):
    for crop in crops:
        np.testing.assert_array_equal(crop - crop[0, 0], COORDINATES[:10, :13])


def test_random_crop_is_determined_by_seed(cropper, crops):
    images = np.stack([COORDINATES] * len(crops))
    np.testing.assert_array_equal(preprocess_images(cropper, images), crops)
    assert not np.array_equal(preprocess_images(cropper, images, seed=(0, 2)), crops)


def test_random_crop_is_centered_in_evaluation(cropper):
    actual = preprocess_images(cropper, COORDINATES[None], EVAL)[0]
    np.testing.assert_array_equal(actual, COORDINATES[1:11, 1:14])


@pytest.fixture(scope="module")
def grouped_batch():
    """Augmented features and labels, all in one group except for `ungrouped`."""
    color_keys = ("rgb", "second_rgb", "ungrouped")
    specs = dict.fromkeys(color_keys, Spec((8, 8, 3), tf.uint8, is_sequence=True))
    preprocessor = ImagePreprocessor(
        lambda _: specs | {"depth": Spec((8, 8, 1), tf.uint16)},
        lambda _: {"mask": Spec((8, 8, 1), tf.int32)},
        [RandomCrop(8), RandomFlip(), RandomBrightness(0.2)],
        (12, 16),
        groups=[["rgb", "second_rgb", "depth", "mask"]],
    )
    frames = np.broadcast_to(COORDINATES + 100, (30, 2, 12, 16, 3))
    columns = np.broadcast_to(COORDINATES[..., 1:2], (30, 12, 16, 1))
    features = dict.fromkeys(color_keys, frames) | {"depth": columns.astype(np.uint16)}
    features, labels = preprocessor.preprocess(
        features, {"mask": columns.astype(np.int32)}, TRAIN, (0, 1)
    )
    return {key: tensor.numpy().astype(int) for key, tensor in (features | labels).items()}


def test_sequence_frames_share_augmentation(grouped_batch):
    np.testing.assert_array_equal(grouped_batch["rgb"][:, 0], grouped_batch["rgb"][:, 1])


def test_only_grouped_keys_share_augmentation(grouped_batch):
    np.testing.assert_array_equal(grouped_batch["rgb"], grouped_batch["second_rgb"])
    assert not np.array_equal(grouped_batch["rgb"], grouped_batch["ungrouped"])


def test_grouped_depth_and_label_share_geometry(grouped_batch):
    first_frames = grouped_batch["rgb"][:, 0]
    columns = first_frames[..., 1] - first_frames[..., 2]  # The brightness offset cancels.
    np.testing.assert_array_equal(grouped_batch["depth"][..., 0], columns)
    np.testing.assert_array_equal(grouped_batch["mask"], grouped_batch["depth"])


def test_random_flip_varies_between_examples(grouped_batch):
    assert set(np.diff(grouped_batch["mask"][:, 0, :2, 0]).ravel()) == {-1, 1}


def test_random_contrast_scales_deviation_from_mean():
    mean = MID_TONES.mean((0, 1))
    expected = ((MID_TONES - mean) * 1.5 + mean) / 255
    np.testing.assert_allclose(augment_mid_tones(RandomContrast(1.5, 1.5)), expected, atol=1e-5)


@pytest.mark.parametrize("order", [1, -1])
def test_contrast_and_saturation_fuse_in_either_order(order):
    mean = MID_TONES.mean((0, 1))
    pixels = ((MID_TONES - mean) * 1.5 + mean) / 255
    luma = pixels @ [[0.299], [0.587], [0.114]]
    steps = [RandomContrast(1.5, 1.5), RandomSaturation(0.3, 0.3)][::order]
    np.testing.assert_allclose(augment_mid_tones(*steps), luma + 0.3 * (pixels - luma), atol=1e-5)


def test_random_brightness_adds_bounded_constant():
    offsets = augment_mid_tones(RandomBrightness(0.1)) - MID_TONES / 255
    assert np.ptp(offsets) < 1e-5 < abs(offsets.mean()) <= 0.1


def test_random_hue_rotates_only_chroma():
    input_luma, input_chroma = convert_to_yiq(MID_TONES / 255)
    luma, chroma = convert_to_yiq(augment_mid_tones(RandomHue(0.25)))
    np.testing.assert_allclose(luma, input_luma, atol=2e-3)
    rotations = chroma / input_chroma
    angle = np.angle(rotations.mean())
    np.testing.assert_allclose(rotations, np.exp(1j * angle), atol=0.05)
    assert 0.05 < abs(angle) <= np.pi / 2


def apply_extreme_contrast(channel_count, mode):
    """Returns the result for two pixels of the values 100 and 140, as one list per channel."""
    steps = [RandomContrast(50, 50), RandomHue(0), GaussianNoise(0)]
    preprocessor = create_preprocessor(Spec((1, 2, channel_count), tf.uint8), steps)
    images = np.uint8([[[[100] * channel_count, [140] * channel_count]]])
    return preprocess_images(preprocessor, images, mode)[0, 0].T.tolist()


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_color_steps_clip_all_channels_but_alpha(channel_count):
    expected = [[0, 255], [0, 255], [0, 255], [100, 140]][:channel_count]
    assert apply_extreme_contrast(channel_count, TRAIN) == expected


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_color_steps_are_skipped_in_evaluation(channel_count):
    assert apply_extreme_contrast(channel_count, EVAL) == [[100, 140]] * channel_count


NOISE_STEPS = [GaussianNoise(0.05), DepthNoise(0.02, dropout=0.1)]


def test_gaussian_noise_has_requested_stddev():
    preprocessor = create_preprocessor(Spec((100, 100, 3)), NOISE_STEPS)
    images = preprocess_images(preprocessor, np.full((1, 100, 100, 3), 128, np.uint8))
    assert images.std() == pytest.approx(0.05, 0.03)


@pytest.fixture(scope="module")
def noisy_depth():
    """Depth in meters, from an input of 2000 mm whose first row is missing."""
    depth = np.full((1, 100, 100, 1), 2000, np.uint16)
    depth[:, 0] = 0
    preprocessor = create_preprocessor(Spec((100, 100, 1)), NOISE_STEPS, depth_keys=["image"])
    return preprocess_images(preprocessor, depth)


def test_depth_noise_preserves_missing_pixels(noisy_depth):
    assert not noisy_depth[:, 0].any()


def test_depth_noise_has_requested_dropout(noisy_depth):
    assert (noisy_depth[:, 1:] == 0).mean() == pytest.approx(0.1, 0.1)


def test_depth_noise_is_relative_to_depth(noisy_depth):
    valid_depths = noisy_depth[noisy_depth > 0]
    assert (valid_depths.mean(), valid_depths.std()) == pytest.approx((2, 0.04), 0.03)


def test_resize_does_not_interpolate_depth():
    depth = np.random.default_rng(0).choice(np.uint16([0, 1000]), (1, 32, 32, 1))
    preprocessor = create_preprocessor(Spec((5, 5, 1), tf.uint16), [Resize(5)], (32, 32))
    assert set(preprocess_images(preprocessor, depth).ravel()) == {0, 1000}


@pytest.fixture(params=GEOMETRY_STEPS)
def photo_preprocessor(request):
    steps = GEOMETRY_STEPS[request.param]
    return create_preprocessor(Spec((*steps[-1].size, 3)), steps, PHOTO.shape[:2])


@pytest.mark.parametrize("mode", [TRAIN, EVAL])
def test_jpeg_input_matches_array_within_documented_tolerance(photo_preprocessor, mode):
    encoded_images = encode_images(photo_preprocessor, [PHOTO] * 3, "JPEG")
    expected = preprocess_images(photo_preprocessor, encoded_images.compute_tensor(), mode)
    errors = 255 * np.abs(preprocess_images(photo_preprocessor, encoded_images, mode) - expected)
    assert errors.mean() < 1.5
    assert np.quantile(errors, 0.99) < 8


@pytest.mark.parametrize("mode", [TRAIN, EVAL])
def test_png_input_matches_array_exactly(photo_preprocessor, mode):
    encoded_images = encode_images(photo_preprocessor, [PHOTO] * 3, "PNG")
    expected = preprocess_images(photo_preprocessor, np.stack([PHOTO] * 3), mode)
    np.testing.assert_array_equal(
        preprocess_images(photo_preprocessor, encoded_images, mode), expected
    )


def test_crop_and_resize_match_pillow():
    steps = GEOMETRY_STEPS["crop_resize"]
    preprocessor = create_preprocessor(Spec((48, 48, 3), tf.uint8), steps, PHOTO.shape[:2])
    expected = Image.fromarray(PHOTO).resize((48, 48), Image.Resampling.BILINEAR, (40, 8, 276, 244))
    actual = preprocess_images(preprocessor, PHOTO[None], EVAL)[0].astype(int)
    assert np.abs(actual - expected).mean() < 3


def test_resize_accepts_images_of_different_sizes():
    preprocessor = create_preprocessor(Spec((4, 4, 3), tf.uint8), [Resize(4)], (None, None))
    images = [np.full((9, 20, 3), 10, np.uint8), np.full((3, 5, 3), 200, np.uint8)]
    outputs = preprocess_images(preprocessor, encode_images(preprocessor, images, "PNG"))
    assert [set(image.ravel()) for image in outputs] == [{10}, {200}]


@pytest.fixture(scope="module")
def chain_and_generator(tmp_path_factory):
    """A fitted chain of Normalize and ImagePreprocessor, and its JPEG records."""
    specs = {"image": Spec((48, 48, 3)), "q": Spec([])}
    steps = [*GEOMETRY_STEPS["crop_resize"], RandomHue()]
    factories = [Normalize, lambda *spec_fns: ImagePreprocessor(*spec_fns, steps, (256, 320))]
    chain = ChainedPreprocessor.from_factories(factories, lambda _: specs, lambda _: None)
    path = tmp_path_factory.mktemp("images") / "data"
    with RecordWriter(path, chain.get_in_feature_specification(TRAIN)) as writer:
        writer.write({"image": PHOTO, "q": 1})
    generator = DefaultRecordInputGenerator(path, 2, memory_budget_bytes=0)
    fit_statistics(chain, generator)
    return chain, generator


def test_deferred_images_are_cast_by_tpu_wrapper(chain_and_generator):
    chain, generator = chain_and_generator
    features, _ = next(iter(generator.create_dataset(TPUPreprocessorWrapper(chain), TRAIN)))
    assert features.image.dtype == tf.bfloat16


def test_decoder_crops_after_other_steps(chain_and_generator):
    chain, _ = chain_and_generator

    @tf.function(autograph=False)
    def preprocess_encoded_images(encoded_images):
        images = EncodedImages(encoded_images, chain.get_in_specs(TRAIN).features.image)
        return chain.preprocess({"image": images, "q": tf.ones(1)}, None, TRAIN)

    op_types = get_op_types(
        preprocess_encoded_images.get_concrete_function(tf.TensorSpec([1], tf.string))
    )
    assert "DecodeAndCropJpeg" in op_types
    assert "DecodeJpeg" not in op_types


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [RandomCrop(20)], "source_size": (12, 16)}, "larger than its input"),
        ({"steps": [Resize(9)]}, r"to \(9, 9\), but the model declares \(8, 8\)"),
        ({"steps": [RandomHue]}, "with parentheses"),
        ({"steps": [], "keys": ["imgae"]}, "Did you mean 'image'"),
    ],
)
def test_constructor_rejects_invalid_arguments(options, message):
    with pytest.raises(T2RError, match=message):
        create_preprocessor(Spec((8, 8, 3)), **options)


@pytest.mark.parametrize("steps", [[RandomCrop(48)], [Resize(10)], [RandomCrop(48), Resize(10)]])
def test_geometry_steps_convert_to_litert(steps, tmp_path):
    specs = {"rgb": Spec((*steps[-1].size, 3)), "depth": Spec((*steps[-1].size, 1))}
    preprocessor = ImagePreprocessor(
        lambda _: specs, steps=steps, source_size=(52, 64), depth_keys=["depth"]
    )
    images = make_random_numpy(preprocessor.get_in_feature_specification(PREDICT), 1, seed=0)

    @tf.function(autograph=False)
    def serve_images(rgb, depth):
        features, _ = preprocessor.preprocess({"rgb": rgb, "depth": depth}, None, PREDICT, (0, 0))
        return features.to_dict()

    signature = serve_images.get_concrete_function(
        **{
            key: tf.TensorSpec((None, *array.shape[1:]), array.dtype)
            for key, array in images.items()
        }
    )
    tf.saved_model.save(tf.Module(), str(tmp_path), signature)
    flatbuffer = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    actual = Interpreter(model_content=flatbuffer).get_signature_runner()(**images)
    for key, expected in serve_images(**images).items():
        np.testing.assert_allclose(actual[key], expected, 1e-4, 1e-4)
