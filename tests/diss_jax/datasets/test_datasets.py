"""Rendered and file data sources, the TFDS cache, and the batches sampled from them."""

import dataclasses
import itertools
import os

import numpy as np
import pytest

from diss_jax import configs, photometry
from diss_jax.datasets.cad import Cad
from diss_jax.datasets.file_source import build_file_source
from diss_jax.datasets.files import Files
from diss_jax.experiments.loading import build_stud_source, load_file_dataset, load_stud_dataset
from diss_jax.methods.diss import stages
from diss_jax.methods.registry import get_method
from diss_jax.photometry.solver import solve_normals
from diss_jax.simulation.render import LIGHTS
from metrology_core.errors import InputError
from metrology_core.io import row_arrays
from metrology_core.training import batches
from tests.helpers import (
    are_trees_equal,
    build_coco_labels,
    build_tiny_config,
    save_image,
    save_json,
    save_video,
)

TFDS_OVERRIDES = {"runtime.loader": "tfdata"}
TRIANGLE_STL = (
    b"solid a\nfacet normal 0 0 0\nouter loop\nvertex 0 0 0\nvertex 9 0 0\nvertex 0 9 9\n"
    b"endloop\nendfacet\nendsolid a\n"
)


def render_dataset(overrides=None):
    return load_stud_dataset(build_tiny_config(overrides), "S")


def get_split_arrays(dataset):
    return {
        name: vars(split) | {"images": split.images[:]} for name, split in dataset.splits.items()
    }


def build_pretext_sampler(dataset):
    return stages.build_pretext_stage(build_tiny_config(), dataset).sampler


@pytest.fixture(scope="module")
def dataset():
    return render_dataset()


@pytest.mark.parametrize(
    ("base", "label_count"), [("alpha05", 25), ("alpha10", 50), ("alpha40", 200)]
)
def test_split_sizes_match_the_paper(base, label_count):
    source = build_stud_source(configs.parse_config(configs.get_config(base)), "N")
    assert source.metadata.crop_config.input_px == 128
    counts = [source.counts[name] for name in ("labelled", "unlabelled", "test")]
    assert counts == [label_count, 500, 100]


def test_only_labelled_and_aligned_splits_share_captures(dataset):
    splits = dataset.splits
    for first, second in itertools.combinations(splits, 2):
        common_ids = set(splits[first].capture_ids) & set(splits[second].capture_ids)
        assert len(common_ids) == (4 if {first, second} == {"labelled", "aligned"} else 0)
    points_px = np.concatenate([splits[name].points_px for name in ("labelled", "test")])
    assert len(np.unique(points_px, axis=0)) == 9
    assert np.isnan(splits["unlabelled"].points_px).all()


def test_normal_map_is_solved_from_its_aligned_photos(dataset):
    photos = dataset.splits["aligned"].images[8:16, ..., 0] / 65535
    expected = photometry.encode_normals(solve_normals(photos, LIGHTS, "least_squares")[0])
    np.testing.assert_allclose(dataset.splits["labelled"].images[1] / 65535, expected, atol=1e-4)


def test_smaller_alpha_gives_a_prefix_of_the_labels(dataset):
    expected = get_split_arrays(dataset.select_labels(slice(2)))
    np.testing.assert_equal(get_split_arrays(render_dataset({"studs.alpha": 0.25})), expected)


@pytest.mark.slow
def test_tfds_cache_preserves_examples_and_is_invalidated_by_config(dataset):
    expected = get_split_arrays(dataset)
    for _ in ("cache miss", "cache hit"):
        np.testing.assert_equal(get_split_arrays(render_dataset(TFDS_OVERRIDES)), expected)
    assert len(render_dataset(TFDS_OVERRIDES | {"studs.test": 2}).splits["test"]) == 2


def test_tfds_gcs_access_is_disabled():
    import tensorflow_datasets as tfds

    assert tfds.core.utils.gcs_utils._is_gcs_disabled


def test_resumed_tf_data_loader_matches_memory_loader(dataset):
    sampler = build_pretext_sampler(dataset)
    expected = list(batches.load_batches_from_memory(sampler, range(10), 2))[2:]
    resumed = list(batches.load_batches_with_tf_data(sampler, range(4, 10), 2))
    assert are_trees_equal(resumed, expected)


@pytest.mark.parametrize("overrides", [{}, TFDS_OVERRIDES], ids=["temporary_file", "tfds"])
def test_disk_backed_dataset_gives_the_same_batches(dataset, monkeypatch, overrides):
    monkeypatch.setattr(row_arrays, "MAX_IN_MEMORY_BYTES", 1000)
    disk_dataset = render_dataset(overrides)
    np.testing.assert_equal(get_split_arrays(disk_dataset), get_split_arrays(dataset))
    disk_sampler = build_pretext_sampler(disk_dataset)
    for array in disk_sampler.arrays.values():
        assert all(isinstance(source, row_arrays.RowFile) for source in array.sources)
    expected = list(batches.load_batches_from_memory(build_pretext_sampler(dataset), range(3), 1))
    for loader in batches.LOADERS.values():
        assert are_trees_equal(list(loader(disk_sampler, range(3), 1)), expected)


def test_sampler_pairs_each_photo_with_its_normal_map(dataset):
    step_indices = [build_pretext_sampler(dataset).get_indices(step) for step in range(20)]
    map_indices = np.concatenate([indices["labelled"] for indices in step_indices])
    photo_indices = np.concatenate([indices["aligned"] for indices in step_indices])
    map_capture_ids = dataset.splits["labelled"].capture_ids[map_indices]
    assert (map_capture_ids == dataset.splits["aligned"].capture_ids[photo_indices]).all()
    assert len(set(photo_indices % 8)) == 8


@pytest.mark.parametrize(
    ("method", "expected_splits", "expected_first_step"),
    [
        ("diss", {"labelled", "aligned", "unlabelled"}, "discriminator_step"),
        ("nrss", {"labelled", "aligned", "unlabelled"}, "sorting_step"),
        ("rss", {"unlabelled"}, "sorting_step"),
    ],
)
def test_pretext_splits_and_first_step_depend_on_method(
    dataset, method, expected_splits, expected_first_step
):
    stage = stages.build_pretext_stage(build_tiny_config({"method": method}), dataset)
    assert set(stage.sampler.arrays) == expected_splits
    assert stage.select_step_fn(0).__name__ == expected_first_step
    assert stages.build_pretext_stage(build_tiny_config({"method": "sl"}), dataset) is None


@pytest.fixture
def files(tmp_path):
    """Three labelled normal maps with two photos each, and three unlabelled photos."""
    for index in range(3):
        save_image(tmp_path / f"{index}.png", np.full((20, 30, 3), (128, 128, 255), np.uint8))
        for name in (f"photos/{index}/a.png", f"photos/{index}/b.png", f"unlabelled/{index}.png"):
            save_image(tmp_path / name, np.full((20, 30), index, np.uint8))
    entries = [(f"{index}.png", 30, 20, [5, 5, 2, 9, 9, 2]) for index in range(3)]
    labels_path = save_json(tmp_path / "labels.json", build_coco_labels(entries))
    return Files(labels_path, photos=tmp_path / "photos", unlabelled=[tmp_path / "unlabelled"])


def load_files(files, overrides=None):
    return load_file_dataset(build_tiny_config(overrides), files)


def compute_fingerprint(files, config):
    requirements = get_method(config).get_data_requirements(config)
    return build_file_source(files, config.data, requirements).metadata.fingerprint


def test_max_labels_selects_first_labels_and_their_photos(files):
    dataset = load_files(dataclasses.replace(files, max_labels=2))
    assert dataset.metadata.input_kind == "normals"
    assert dataset.splits["aligned"].capture_ids.tolist() == ["0.png", "0.png", "1.png", "1.png"]


def test_unlabelled_frames_are_sampled_evenly_across_files(files, tmp_path):
    frames = [np.full((16, 16), 20 * index, np.uint8) for index in range(9)]
    save_video(tmp_path / "unlabelled/v.avi", frames)
    images = load_files(files, {"data.max_unlabelled": 6}).splits["unlabelled"].images
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)) / 257, [0, 2, 20, 60, 100, 140], atol=2)


def test_fingerprint_depends_on_content_not_path(files, tmp_path):
    config = build_tiny_config()
    original_fingerprint = compute_fingerprint(files, config)
    moved_directory = (tmp_path / "unlabelled").rename(tmp_path / "moved")
    moved_files = dataclasses.replace(files, unlabelled=[moved_directory])
    assert compute_fingerprint(moved_files, config) == original_fingerprint
    save_image(moved_directory / "1.png", np.full((20, 30), 9, np.uint8))
    assert compute_fingerprint(moved_files, config) != original_fingerprint


@pytest.mark.parametrize(
    ("base", "uses_mesh", "expected"),
    [
        ("alpha05", False, "files-38b7dddb87661f2adfa4dc6b"),
        ("precise", False, "files-7a43c8e2c0bc5d7b4c2e520b"),
        ("precise", True, "files-8901d5eaf56b60a5f74fa564"),
    ],
)
def test_fingerprint_matches_hash_stored_by_earlier_runs(
    files, tmp_path, base, uses_mesh, expected
):
    """`run.json` stores the fingerprint, so a different hash blocks resuming."""
    mesh_path = tmp_path / "mesh.stl"
    mesh_path.write_bytes(TRIANGLE_STL)
    cad = Cad(mesh_path, {"base": (0.0, 0.0, 0.0), "tip": (0.0, 9.0, 9.0)}, 0.25, 30.0)
    inputs = Files(None, cad=cad) if uses_mesh else Files(files.labels)
    assert compute_fingerprint(inputs, configs.parse_config(configs.get_config(base))) == expected


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("photos/1/a.png", (21, 30), "a.png: the size 30 x 21 differs from .* normal map, 1.png"),
        ("2.png", (20, 30), "2.png.*--input"),
        ("1.png", (30, 20), "30 x 20 for 1.png, .* 20 x 30"),
    ],
)
def test_error_names_image_of_wrong_size_or_kind(files, tmp_path, name, shape, message):
    save_image(tmp_path / name, np.zeros(shape, np.uint8))
    with pytest.raises(InputError, match=message):
        load_files(files)


def test_error_names_damaged_unlabelled_file_with_tfds(files, tmp_path):
    (tmp_path / "unlabelled/1.png").write_text("no image")
    with pytest.raises(InputError, match=r"^\S*unlabelled/1.png: [\w ]*is damaged"):
        load_files(files, TFDS_OVERRIDES)


@pytest.mark.parametrize("pattern", ["labelled-index-*.npz", "**/*-labelled.tfrecord-*"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_file_raises_input_error(files, tmp_path, pattern, kept_fraction):
    overrides = TFDS_OVERRIDES | {"runtime.cache_dir": str(tmp_path / "cache")}
    data_directory = tmp_path / "cache" / load_files(files, overrides).metadata.fingerprint
    (path,) = data_directory.glob(pattern)
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    with pytest.raises(InputError, match=rf"{data_directory.name}: .*Delete this directory"):
        load_files(files, overrides).splits["labelled"].images[:]


def test_test_labels_on_training_images_are_rejected(files):
    with pytest.raises(InputError, match="also a training image"):
        load_files(dataclasses.replace(files, test_labels=files.labels))
