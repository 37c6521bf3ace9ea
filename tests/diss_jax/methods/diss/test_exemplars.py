"""The paper's network reports no object on a sheet without a stud."""

import jax
import numpy as np
import pytest
import trimesh

from diss_jax.datasets.examples import Example, Split
from diss_jax.datasets.rendered_source import render_stud_frames
from diss_jax.geometry import CropConfig
from diss_jax.inference.model import Model
from diss_jax.inference.uncertainty import UncertaintyCalibration
from diss_jax.methods.diss.exemplar_fitting import fit_exemplars
from diss_jax.models.diss import DissNetwork
from diss_jax.simulation import meshes
from diss_jax.simulation.scenes import Camera


def render_centred_examples(stud, indices):
    """Returns 64 px normal maps around the stud."""
    frames = [render_stud_frames(stud, 0, Camera(), str(index), None)[0] for index in indices]
    return [Example.from_frame(frame, CropConfig(64, scale=1.0)) for frame in frames]


@pytest.mark.slow
def test_weld_bead_without_stud_is_no_object():
    stud = meshes.build_stud("S")
    buried_mesh = trimesh.creation.cylinder(stud.base_radius_mm, 0.1).apply_translation((0, 0, -1))
    labelled = Split.from_examples(render_centred_examples(stud, range(4)))
    network = DissNetwork(64, (4, 4, 4), (4, 4, 4), keypoint_count=2)
    params = network.init_params(jax.random.key(0))  # which predict the centre
    model = Model(
        network,
        params | {"templates": fit_exemplars(labelled)},
        meshes.KEYPOINT_NAMES,
        CropConfig(64),
        "normals",
        {"normals": UncertaintyCalibration((1.0, 1.0))},
    )
    examples = render_centred_examples(stud, range(4, 7))
    examples += render_centred_examples(meshes.Stud(buried_mesh, np.zeros((2, 3))), range(3))
    predictions = model.predict_all(np.array([example.image for example in examples]))
    assert [item.status[0] for item in predictions] == 3 * ["ok"] + 3 * ["no_object"]
