"""The pure components of the precise method, on inputs with known results."""

import dataclasses
import functools

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from diss_jax import geometry
from diss_jax.methods.precise.augmentation import AugmentationConfig, augment_example
from diss_jax.methods.precise.stages import estimate_rotation_range_deg
from diss_jax.methods.precise.template_fitting import TemplateImages, convert_to_xy, fit_templates
from diss_jax.models.precise import templates, voting
from metrology_core.errors import InputError
from metrology_core.images import convert_to_uint16
from tests.helpers import build_tiny_config, render_blob

NO_AUGMENTATION = AugmentationConfig(64, 0, 0, 0, 0, 0, 0)


def compute_centroid(channel):
    weights = np.maximum(channel - channel.max() / 3, 0) ** 2
    return [np.average(axis, weights=weights) for axis in np.indices(channel.shape)[::-1]]


def sample_windows(config, image, points_px, is_normals=False):
    """Returns 12 augmented windows of `image`, and the points in each."""
    example = {
        "images": np.stack([image, image]),
        "points_px": np.float32(points_px),
        "is_normals": is_normals,
        "is_random_crop": False,
        "is_pseudo_labelled": False,
    }
    augment_batch = jax.jit(jax.vmap(functools.partial(augment_example, config), (0, None)))
    return jax.device_get(augment_batch(jax.random.split(jax.random.PRNGKey(0), 12), example))


@pytest.mark.parametrize("seed", range(12))
def test_crop_transform_matches_cropped_pixels(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(60, 900, 2)
    scale = rng.choice([1, rng.uniform(0.3, 1)])
    centre = rng.uniform(25, size - 25)
    image = np.dstack([render_blob(*size, centre, 2.5 / scale / size[0])] * 3)
    image = convert_to_uint16(image) if seed % 2 else np.uint8(image * 255)
    crop, input_from_image = geometry.CropConfig(96, scale)(image, centre + rng.uniform(-9, 9, 2))
    assert crop.shape == (96, 96, 3)
    assert crop.dtype == np.uint16
    assert crop.max() > 60_000
    np.testing.assert_allclose(
        input_from_image(centre[None])[0], compute_centroid(crop[..., 0]), atol=0.05
    )


def test_span_outliers_are_detected_despite_missing_points():
    points_px = np.random.default_rng(0).normal([[50, 80], [50, 40], [60, 60]], 3, (6, 3, 2))
    points_px[1, 0] = (900, 700)
    points_px[2, 1:] = np.nan
    points_px[3] = np.nan
    assert np.flatnonzero(geometry.find_span_outliers(points_px)).tolist() == [1]
    assert not geometry.find_span_outliers(points_px[:, :1]).any()


def test_crop_scale_depends_on_object_size_not_frame_size_or_outliers():
    def build_crop_config(points_px, image_size):
        return geometry.CropConfig.from_keypoints(points_px, np.array(image_size), 128)

    points_px = np.tile([[50.0, 80], [50, 48]], (9, 1, 1))
    points_px[3, 1] = 1900
    assert build_crop_config(points_px, (128, 128)) == geometry.CropConfig(128, 1, 1)
    assert build_crop_config(points_px, (4000, 4000)) == geometry.CropConfig(128, 1, 0.5)
    assert build_crop_config(points_px * 6, (640, 480)).scale == 0.25
    assert build_crop_config(points_px[:, :1], (99, 99)).scale == 1


@pytest.mark.slow
def test_augmented_points_match_warped_pixels():
    points_px = np.array([[60.3, 78.6], [66.8, 49.1]])
    channels = [render_blob(128, 128, point, 0.012) for point in (*points_px, points_px[0])]
    image = convert_to_uint16(np.dstack(channels))
    config = AugmentationConfig(64, 180, 0.15, 6, 3, 1.5, 0, flip_permutation=(1, 0))
    windows, augmented_px = sample_windows(config, image, points_px)
    centroids_px = np.array([list(map(compute_centroid, window[:2])) for window in windows])
    unflipped_errors_px = np.abs(centroids_px - augmented_px).max(axis=(1, 2))
    flipped_errors_px = np.abs(centroids_px - augmented_px[:, ::-1]).max(axis=(1, 2))
    assert np.minimum(unflipped_errors_px, flipped_errors_px).max() < 0.12
    assert 0 < np.mean(flipped_errors_px < unflipped_errors_px) < 1


@pytest.mark.slow
def test_sphere_normal_map_is_invariant_to_rotation_and_flip():
    y, x = (np.indices((128, 128)) - 63.5) / 60
    normals = np.dstack([x, -y, np.sqrt(np.maximum(1 - x * x - y * y, 0))])
    normal_map = convert_to_uint16((normals + 1) / 2)
    centre_px = [[63.5, 63.5]]
    config = dataclasses.replace(NO_AUGMENTATION, rotation_deg=180, flip_permutation=(0,))
    expected, _ = sample_windows(NO_AUGMENTATION, normal_map, centre_px, is_normals=True)
    rotated, _ = sample_windows(config, normal_map, centre_px, is_normals=True)
    assert np.ptp(expected) > 2
    assert np.abs(rotated - expected).max() < 0.21  # each has noise of up to 0.1


def build_exact_votes(points_px):
    """Returns the [batch, keypoint, 3, cell] votes of a 64 px window that minimise the loss."""
    coordinates_px = 4 * np.arange(16) + 1.5
    centres_px = np.reshape(np.meshgrid(coordinates_px, coordinates_px), (2, -1))
    offsets_px = points_px[..., None] - centres_px
    heatmap = np.clip(np.exp(-(offsets_px**2).sum(axis=-2, keepdims=True) / 50), 1e-9, 1 - 1e-6)
    logits = np.log(heatmap / (1 - heatmap)) + 4
    return np.concatenate([logits, offsets_px / 8], axis=-2, dtype=np.float32)


def test_decode_votes_is_subpixel_exact_and_scores_second_peak():
    points_px = np.array([[[20.3, 41.7], [0.2, 62.9]]])
    votes = build_exact_votes(points_px)
    decoded_px, confidence, second_peak_score = voting.decode_votes(votes)
    np.testing.assert_allclose(decoded_px, points_px, atol=1e-4)
    assert confidence.min() > 0.9
    assert second_peak_score.max() < 0.05

    second_peak_logits = build_exact_votes(points_px + np.array([25, -25]))[:, 0, 0] - 1
    votes[:, 0, 0] = np.maximum(votes[:, 0, 0], second_peak_logits)
    decoded_px, _, second_peak_score = voting.decode_votes(votes)
    np.testing.assert_allclose(decoded_px, points_px, atol=1e-4)
    assert second_peak_score[0, 0] > 0.5


@pytest.mark.slow
def test_losses_are_minimal_at_ground_truth_and_ignore_missing_points():
    points_px = np.array([[[20.3, 41.7], [40, 30]]], np.float32)
    votes = jnp.asarray(build_exact_votes(points_px))
    exact_losses = voting.compute_losses(votes, points_px)
    shifted_losses = voting.compute_losses(votes, points_px + 1)
    assert all(exact_losses[name] < shifted_losses[name] for name in exact_losses)

    points_px[0, 1] = np.nan
    gradient = jax.grad(lambda x: sum(voting.compute_losses(x, points_px + 1).values()))(votes)
    assert np.abs(gradient[0, 0]).max() > 0
    assert not np.any(gradient[0, 1])


def test_rotation_range_is_full_only_for_labels_of_varied_orientation():
    rng = np.random.default_rng(0)

    def sample_labels(max_angle_deg):
        angles = np.radians(rng.uniform(-max_angle_deg, max_angle_deg, (20, 1)))
        return convert_to_xy(np.exp(1j * angles) * [0, 30j] + 60)

    upright_px = sample_labels(25)
    upright_px[4] = upright_px[4, ::-1]  # a label with swapped points
    assert estimate_rotation_range_deg(sample_labels(180)) == 180
    for points_px in (upright_px, upright_px[:5], upright_px[:, :1]):
        assert 10 < estimate_rotation_range_deg(points_px) < 25


def test_flip_pairs_are_parsed_and_validated():
    def parse_flip_pairs(text):
        config = build_tiny_config({"method": "precise", "precise.flip_pairs": text})
        return config.precise.get_flip_permutation(("nose", "l", "r"))

    assert parse_flip_pairs("") == ()
    assert parse_flip_pairs("nose:nose") == (0, 1, 2)
    assert parse_flip_pairs(" l : r") == (0, 2, 1)
    for text in ("l", "l:ear", "l:r,r:nose"):
        with pytest.raises(InputError, match="flip_pairs"):
            parse_flip_pairs(text)


def render_pegs(count, seed, anchor_shift=0.25):
    """Returns images of two discs, and their [image, 2, 2] keypoints.

    The second disc is centred on the second keypoint. The first disc lies `anchor_shift` of the way
    from the first keypoint to the second.
    """
    rng = np.random.default_rng(seed)
    y, x = np.indices((96, 96))
    images = []
    points_px = []
    for _ in range(count):
        axis = rng.uniform(26, 40) * np.exp(1j * rng.uniform(-1.9, -1.2))
        centres_px = convert_to_xy(complex(*rng.uniform(42, 54, 2)) + np.array([-0.5, 0.5]) * axis)
        discs = sum(
            np.clip(radius - np.hypot(x - centre_x, y - centre_y), 0, 1)
            for (centre_x, centre_y), radius in zip(centres_px, (9, 6), strict=True)
        )
        grey = 0.3 + rng.uniform(0.2, 0.5) * discs + rng.normal(0, 0.01, x.shape)
        images.append(np.dstack([convert_to_uint16(cv2.GaussianBlur(grey, (0, 0), 0.6))] * 3))
        base_px = (centres_px[0] - anchor_shift * centres_px[1]) / (1 - anchor_shift)
        points_px.append([base_px, centres_px[1]])
    return np.array(images), np.array(points_px)


def fit_photo_templates(images, points_px):
    image_set = TemplateImages(images, np.arange(len(images)), is_normals=False)
    return fit_templates([image_set], points_px, shift_partners=(0, 1))


@pytest.mark.slow
def test_templates_locate_occluded_keypoint_and_score_mismatch_low():
    params = fit_photo_templates(*render_pegs(10, 0)).params
    assert params["anchors_from_points"][0, 1] == pytest.approx(0.25, abs=0.03)
    images, points_px = render_pegs(8, 1)
    noise_px = np.random.default_rng(0).uniform(-1, 1, points_px.shape).astype(np.float32)
    initial_px = points_px + noise_px
    refined_px, scores = templates.refine_keypoints(3, params, images, False, initial_px)
    assert np.abs(refined_px - points_px).mean() < 0.06
    assert scores.min() > 0.7
    shifted_images = np.roll(images, 7, axis=2)
    _, mismatch_scores = templates.refine_keypoints(3, params, shifted_images, False, initial_px)
    assert mismatch_scores.max() < 0.5


@pytest.mark.slow
def test_template_fit_corrects_noisy_labels_and_rejects_non_rigid_object():
    rng = np.random.default_rng(0)
    images, points_px = render_pegs(16, 2, anchor_shift=0)
    noisy_px = points_px + rng.normal(0, 1, points_px.shape)
    fit = fit_photo_templates(images, noisy_px)
    corrected_px = fit.params["points_from_anchors"] @ fit.anchors_px
    assert np.abs(corrected_px - points_px).mean() < 0.6 * np.abs(noisy_px - points_px).mean()
    noise_images = np.array([cv2.resize(rng.random((12, 12, 3)), (96, 96)) for _ in images])
    assert fit_photo_templates(convert_to_uint16(noise_images), points_px) is None


@pytest.mark.slow
def test_template_fit_excludes_only_the_incomplete_label():
    images, points_px = render_pegs(10, 0)
    points_px[2, 1] = np.nan
    fit = fit_photo_templates(images, points_px)
    has_nan = np.isnan(fit.anchors_px).any(axis=(1, 2))
    assert has_nan.tolist() == [index == 2 for index in range(10)]
