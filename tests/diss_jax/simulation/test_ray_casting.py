"""Ray culling must not change any query's result."""

import numpy as np
import pytest
import trimesh

from diss_jax import configs
from diss_jax.datasets.rendered_source import build_rendered_source
from diss_jax.datasets.requirements import DataRequirements
from diss_jax.simulation import meshes, render
from diss_jax.simulation.ray_casting import RayCaster
from diss_jax.simulation.scenes import Camera, sample_scene

RAYS = Camera().compute_rays(1).reshape(-1, 3)


def assert_first_hits_match_trimesh(mesh):
    expected_faces = mesh.ray.intersects_first(np.zeros_like(RAYS), RAYS)
    ray_indices, faces = RayCaster(mesh).find_first_hits(RAYS.T)
    assert len(ray_indices) > 500
    np.testing.assert_array_equal(ray_indices, np.flatnonzero(expected_faces >= 0))
    np.testing.assert_array_equal(faces, expected_faces[ray_indices])


@pytest.mark.parametrize("stud_type", configs.STUD_TYPES)
def test_hits_and_shadows_match_casting_every_ray(stud_type):
    rng = np.random.default_rng(0)
    scene = sample_scene(rng, meshes.build_stud(stud_type), Camera())
    assert_first_hits_match_trimesh(scene.mesh)

    origins_mm = rng.normal(scene.sheet_origin_mm, 10, (10_000, 3)).astype(np.float32)
    query_mask = rng.random(len(origins_mm)) < 0.9
    light = rng.choice(render.LIGHTS).astype(np.float32)
    is_occluded = scene.mesh.ray.intersects_any(origins_mm, np.tile(light, (len(origins_mm), 1)))
    indices = RayCaster(scene.mesh).find_occluded(origins_mm.T, light, query_mask)
    assert len(indices) > 200
    np.testing.assert_array_equal(indices, np.flatnonzero(is_occluded & query_mask))


def test_face_that_extends_behind_the_camera_is_hit():
    vertices_mm = [[-90, -9, -400], [90, -9, -400], [0, -9, 100]]
    assert_first_hits_match_trimesh(trimesh.Trimesh(vertices_mm, [[0, 1, 2]]))


def test_aligned_photos_reuse_the_labelled_captures(monkeypatch):
    studs = configs.StudsSection(alpha=0.5, unlabelled=4)
    source = build_rendered_source("T", studs, configs.DataSection(input_px=72), DataRequirements())
    expected_images = [example.image for example in source.generators["aligned"]()]
    assert len(list(source.generators["labelled"]())) == 2
    monkeypatch.delattr(render, "render_capture")
    images = [example.image for example in source.generators["aligned"]()]
    np.testing.assert_array_equal(images, expected_images)
