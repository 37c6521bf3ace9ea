"""Loads a data set in the form that a config's method requires."""

from diss_jax.configs import Config
from diss_jax.datasets.examples import Dataset, DataSource
from diss_jax.datasets.file_source import build_file_source
from diss_jax.datasets.files import Files, read_training_labels
from diss_jax.datasets.loading import load_dataset
from diss_jax.datasets.rendered_source import build_rendered_source
from diss_jax.datasets.scenes import SceneDataset, load_scene_dataset
from diss_jax.methods.registry import get_method
from metrology_core.errors import InputError


def build_stud_source(config: Config, stud_type: str) -> DataSource:
    """Returns the source that renders studs of `stud_type`."""
    requirements = get_method(config).get_data_requirements(config)
    return build_rendered_source(stud_type, config.studs, config.data, requirements)


def load_stud_dataset(config: Config, stud_type: str) -> Dataset:
    """Returns the rendered studs of `stud_type`."""
    method = get_method(config)
    source = build_stud_source(config, stud_type)
    method.check_config(config, source.metadata.keypoints)
    return load_dataset(source, config.runtime)


def load_file_dataset(config: Config, files: Files) -> Dataset | SceneDataset:
    """Returns the user's `files` as a data set, after reading and checking all of them."""
    method = get_method(config)
    requirements = method.get_data_requirements(config)
    if files.cad and not requirements.mesh_render_count:
        reason = f"the method is {config.method}, and only the precise method trains on a mesh"
        raise InputError(files.cad.mesh, reason, "Leave out --config")
    labels = read_training_labels(files.labels, files) if files.labels else None
    if labels and labels.has_several_objects and requirements.takes_scenes:
        method.check_config(config, labels.keypoints)
        return load_scene_dataset(labels, files, config.data.max_unlabelled)
    source = build_file_source(files, config.data, requirements, labels)
    method.check_config(config, source.metadata.keypoints)
    return load_dataset(source, config.runtime)
