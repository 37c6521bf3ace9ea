"""The calibration file. Every stored key is spelt out, so that renaming a field cannot change it.

`is_scale_sigma_specified`, `edges.response`, `edges.core_sigma_px` and `reference.edge_shift` are
optional, as is `reference.dot_radius`.

The conversion does not use pydantic, whose import would measurably delay `planar_jax measure`.
"""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import DTypeLike

from metrology_core.io.archives import ArchiveFormat
from planar_jax.calibration.distances import Calibration, EdgeBias, ReferenceBoard
from planar_jax.calibration.master_response import MasterResponse
from planar_jax.plane_map import PlaneMap

if TYPE_CHECKING:
    from planar_jax.calibration.network import NetworkCalibration

FORMAT = ArchiveFormat("planar_jax", "calibration", 1, "Copy it again, or calibrate again")

type JsonObject = dict[str, Any]
type Arrays = dict[str, np.ndarray]


def _parse_array(value: Any, shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Returns `value` as a finite array of `shape`, in which -n means a length of at least n."""
    array = np.asarray(value).astype(dtype, casting="same_kind", copy=False)
    for length, expected in zip(array.shape, shape, strict=True):
        is_valid = length >= -expected if expected < 0 else length == expected
        if not is_valid:
            raise ValueError(f"shape {array.shape} does not match {shape}")
    return np.asarray_chkfinite(array)


def _parse_float(value: Any) -> float:
    return float(_parse_array(value, ()))


def _parse_optional_float(value: Any) -> float | None:
    return None if value is None else _parse_float(value)


def _parse_optional_bool(value: Any) -> bool | None:
    return None if value is None else bool(_parse_array(value, (), bool))


def _serialise_camera(camera: PlaneMap) -> JsonObject:
    centre = None
    if camera.camera_centre_mm is not None and camera.centre_covariance_factor_mm is not None:
        centre = {
            "place_mm": camera.camera_centre_mm.tolist(),
            "modes_mm": camera.centre_covariance_factor_mm.tolist(),
        }
    return {
        "name": camera.name,
        "size_px": camera.image_size,
        "low_px": camera.low_px.tolist(),
        "high_px": camera.high_px.tolist(),
        "noise_px": camera.noise_px,
        "viewpoint": centre,
    }


def _parse_camera(entry: JsonObject, arrays: Arrays, index: int) -> PlaneMap:
    prefix = f"cameras/{index}"
    image_size = None
    if entry["size_px"] is not None:
        image_size = tuple(_parse_array(entry["size_px"], (2,), int).tolist())
    centre_mm = None
    centre_factor_mm = None
    if entry["viewpoint"] is not None:
        centre_mm = _parse_array(entry["viewpoint"]["place_mm"], (3,))
        centre_factor_mm = _parse_array(entry["viewpoint"]["modes_mm"], (3, -3))
        if centre_mm[2] <= 0:
            raise ValueError(f"{prefix}: the camera height {centre_mm[2]:g} mm is not positive")
    factor_mm = _parse_array(arrays[f"{prefix}/modes_mm"], (-2, -2, 2, -1), np.float32)
    camera = PlaneMap(
        name=str(entry["name"]),
        image_size=image_size,
        low_px=_parse_array(entry["low_px"], (2,)),
        high_px=_parse_array(entry["high_px"], (2,)),
        grid_points_mm=_parse_array(arrays[f"{prefix}/places_mm"], (-4, -4, 2)),
        valid_region_mask=_parse_array(arrays[f"{prefix}/covered"], (-1, -1), bool),
        covariance_factor_mm=factor_mm,
        noise_px=_parse_float(entry["noise_px"]),
        camera_centre_mm=centre_mm,
        centre_covariance_factor_mm=centre_factor_mm,
    )
    if not (camera.valid_region_mask.any() and (camera.low_px < camera.high_px).all()):
        raise ValueError(f"{prefix}: the valid region is empty")
    return camera


def _serialise_master_response(response: MasterResponse) -> JsonObject:
    return {
        "dark_level": response.dark_level,
        "gain": response.gain,
        "clipping_shift_px": response.clipping_shift_px,
        "clipped_fraction": response.clipped_fraction,
        "asymmetry": response.asymmetry,
    }


def _parse_master_response(entry: JsonObject) -> MasterResponse:
    response = MasterResponse(
        dark_level=_parse_float(entry["dark_level"]),
        gain=_parse_float(entry["gain"]),
        clipping_shift_px=_parse_float(entry["clipping_shift_px"]),
        clipped_fraction=_parse_float(entry["clipped_fraction"]),
        asymmetry=_parse_optional_float(entry["asymmetry"]),
    )
    if response.dark_level < 0:
        raise ValueError(f"dark_level {response.dark_level:g} is negative")
    return response


def _serialise_edge_bias(edge_bias: EdgeBias) -> JsonObject:
    entry: JsonObject = {
        "blur_share": edge_bias.blur_fraction,
        "offset_px": edge_bias.offset_px,
        "offset_modes_px": edge_bias.offset_covariance_factor_px,
        "scatter_px": edge_bias.residual_sigma_px,
        "blur_px": edge_bias.blur_px,
    }
    if edge_bias.core_sigma_px is not None:
        entry["core_sigma_px"] = edge_bias.core_sigma_px
    if edge_bias.master_response:
        entry["response"] = _serialise_master_response(edge_bias.master_response)
    return entry


def _parse_edge_bias(entry: JsonObject) -> EdgeBias:
    return EdgeBias(
        blur_fraction=_parse_float(entry["blur_share"]),
        offset_px=_parse_float(entry["offset_px"]),
        offset_covariance_factor_px=tuple(_parse_array(entry["offset_modes_px"], (2,)).tolist()),
        residual_sigma_px=_parse_float(entry["scatter_px"]),
        blur_px=_parse_float(entry["blur_px"]),
        core_sigma_px=_parse_optional_float(entry.get("core_sigma_px")),
        master_response=_parse_master_response(entry["response"]) if "response" in entry else None,
    )


def _serialise_reference_board(reference: ReferenceBoard) -> JsonObject:
    entry: JsonObject = {
        "board": reference.board,
        "axes_mm": reference.axes_mm.tolist(),
        "strain_sigma": reference.strain_sigma,
        "thickness_mm": reference.thickness_mm,
    }
    if reference.edge_shift is not None:
        entry["edge_shift"] = reference.edge_shift
    if reference.dot_radius is not None:
        entry["dot_radius"] = reference.dot_radius
    return entry


def _parse_reference_board(entry: JsonObject) -> ReferenceBoard:
    return ReferenceBoard(
        board=str(entry["board"]),
        axes_mm=_parse_array(entry["axes_mm"], (2, 2)),
        strain_sigma=_parse_float(entry["strain_sigma"]),
        thickness_mm=_parse_float(entry["thickness_mm"]),
        edge_shift=_parse_optional_float(entry.get("edge_shift")),
        dot_radius=_parse_optional_float(entry.get("dot_radius")),
    )


def _serialise_network(calibration: "NetworkCalibration") -> Arrays:
    arrays = {"network/trained_mm": calibration.training_pairs_mm}
    for name in ("mean_px", "scaled_from_px", "mean_mm", "spread_mm"):
        arrays[f"network/{name}"] = calibration.params["scaling"][name]
    for index in range(len(calibration.widths) + 1):
        layer = calibration.params["snapshots"]["params"][f"Dense_{index}"]
        arrays[f"network/{index}/kernels"] = layer["kernel"]
        arrays[f"network/{index}/biases"] = layer["bias"]
    return arrays


def _parse_network(calibration: Calibration, entry: JsonObject, arrays: Arrays) -> Calibration:
    """Returns `calibration` with the stored network added."""
    from planar_jax.calibration.network import NetworkCalibration

    def get_array(name: str, *shape: int) -> np.ndarray:
        return _parse_array(arrays[f"network/{name}"], shape, np.float32)

    widths = tuple(_parse_array(entry["widths"], (-1,), int).tolist())
    input_count = 4 * len(calibration.cameras)
    scaling = {
        "mean_px": get_array("mean_px", input_count),
        "scaled_from_px": get_array("scaled_from_px", input_count, input_count),
        "mean_mm": get_array("mean_mm"),
        "spread_mm": get_array("spread_mm"),
    }
    snapshot_count = len(get_array("0/biases", -1, widths[0]))
    layers = {
        f"Dense_{index}": {
            "kernel": get_array(f"{index}/kernels", snapshot_count, fan_in, fan_out),
            "bias": get_array(f"{index}/biases", snapshot_count, fan_out),
        }
        for index, (fan_in, fan_out) in enumerate(itertools.pairwise((input_count, *widths, 1)))
    }
    params = {"scaling": scaling, "snapshots": {"params": layers}}
    training_pairs_mm = get_array("trained_mm", -2, 4)
    return NetworkCalibration.from_calibration(calibration, widths, params, training_pairs_mm)


def save(calibration: Calibration, path: Path | str) -> None:
    """Writes the calibration to `path` atomically."""
    reference = calibration.reference_board
    header = {
        "cameras": [_serialise_camera(camera) for camera in calibration.cameras],
        "scale_sigma": calibration.scale_sigma,
        "plane": calibration.plane_description,
        "about": dict(calibration.metadata),
        "edges": _serialise_edge_bias(calibration.edge_bias),
        "reference": None if reference is None else _serialise_reference_board(reference),
        "network": None,
    }
    if calibration.is_scale_sigma_specified is not None:
        header["is_scale_sigma_specified"] = calibration.is_scale_sigma_specified
    arrays = {}
    for index, camera in enumerate(calibration.cameras):
        arrays[f"cameras/{index}/places_mm"] = camera.grid_points_mm
        arrays[f"cameras/{index}/covered"] = camera.valid_region_mask
        arrays[f"cameras/{index}/modes_mm"] = camera.covariance_factor_mm
    if type(calibration) is not Calibration:  # importing the subclass would import JAX
        network = cast("NetworkCalibration", calibration)
        header["network"] = {"widths": network.widths}
        arrays |= _serialise_network(network)
    FORMAT.write_archive(Path(path), header, arrays)


def load(path: Path | str) -> Calibration:
    """Returns the calibration stored at `path`. Imports JAX only if the file holds a network."""
    with FORMAT.read_archive(Path(path)) as (header, arrays):
        cameras = tuple(
            _parse_camera(entry, arrays, index) for index, entry in enumerate(header["cameras"])
        )
        component_counts = {
            (
                camera.covariance_factor_mm.shape[-1],
                np.asarray(camera.centre_covariance_factor_mm).shape,
            )
            for camera in cameras
        }
        if len(component_counts) != 1:
            raise ValueError(f"the cameras must share one component count: {component_counts}")
        reference = header["reference"]
        calibration = Calibration(
            cameras=cameras,
            scale_sigma=_parse_float(header["scale_sigma"]),
            plane_description=str(header["plane"]),
            metadata=dict(header["about"]),
            edge_bias=_parse_edge_bias(header["edges"]),
            reference_board=None if reference is None else _parse_reference_board(reference),
            is_scale_sigma_specified=_parse_optional_bool(header.get("is_scale_sigma_specified")),
        )
        if header["network"] is None:
            return calibration
        return _parse_network(calibration, header["network"], arrays)
