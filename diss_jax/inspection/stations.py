"""Loads a stations file: each camera's model, lights, calibration and studs."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.spatial

from diss_jax.geometry import Region
from diss_jax.inference import model as models
from diss_jax.inspection.cameras import StationCamera
from diss_jax.inspection.measuring import StudStation
from diss_jax.inspection.reference_frame import DatumReferenceFrame, UncertainVector, locate_point
from diss_jax.inspection.results import StudSpecification
from diss_jax.inspection.stations_schema import StationTable, StudTable, read_station_tables
from diss_jax.photometry import captures
from diss_jax.photometry.solver import METHODS
from diss_jax.photometry.stereo import Stereo
from metrology_core.errors import InputError
from metrology_core.io.directories import resolve_unicode_path
from planar_jax.calibration import store
from planar_jax.calibration.world_camera import WorldCamera
from planar_jax.geometry.complex_points import convert_to_complex, convert_to_xy

MAX_DATUMS = 100  # per station
_SAME_STUD_LENGTHS = 0.25  # two stations' nominals that are nearer than this are one stud


class _TableLocation(NamedTuple):
    """A table of a stations file, for error messages and for resolving relative paths."""

    file_path: Path
    dotted_key: str

    def __str__(self) -> str:
        return f"{self.file_path}, {self.dotted_key}"

    def append_key(self, key: str) -> "_TableLocation":
        return _TableLocation(self.file_path, f"{self.dotted_key}.{key}")

    def require_value[T](self, key: str, value: T | None, description: str = "a number") -> T:
        """Returns `value`, or raises `InputError` if no table specifies `key`."""
        if value is None:
            raise InputError(str(self), f"{key} is missing", f"Add it, as {description}")
        return value

    def resolve_path(self, key: str, text: str | None) -> Path:
        """Returns the path that the required `key` holds, relative to the file's directory."""
        path = Path(self.require_value(key, text, "a path in quotes").replace("\\", "/"))
        if path.parts[:1] == ("~",):
            path = path.expanduser()
        return resolve_unicode_path(self.file_path.parent / path)


def _build_stereo(location: _TableLocation, table: StationTable, model: models.AnyModel) -> Stereo:
    """Returns the model's settings or, with `lights`, another rig's with the model as default."""
    paths = {"intensities": table.intensities, "dark": table.dark, "flat": table.flat}
    options: dict[str, Any] = {
        key: location.resolve_path(key, text) for key, text in paths.items() if text is not None
    }
    if table.gamma is not None:
        options["gamma"] = table.gamma
    if table.method or (table.lights is not None and not model.stereo):
        options["method"] = location.require_value("method", table.method, " or ".join(METHODS))
    if table.lights is not None or not model.stereo:
        lights_path = location.resolve_path("lights", table.lights)
        return Stereo.of_files(lights_path, defaults=model.stereo, **options)
    if options:
        reason = f"{min(options)} describes another rig than the model's"
        raise InputError(str(location), reason, "Give that rig's lights too")
    return model.stereo


def _check_model(location: _TableLocation, table: StationTable, model: models.AnyModel) -> None:
    """Raises `InputError` unless the model finds a stud's base and tip on normal maps."""
    names = table.keypoints
    has_two_known_names = len(names) == len(set(names) & set(model.keypoints)) == 2
    if "normals" not in model.input_kinds or not has_two_known_names:
        input_kinds = " and ".join(model.input_kinds)
        reason = f"the model finds {', '.join(model.keypoints)} on {input_kinds}"
        hint = 'Use a model for normal maps, and keypoints = ["base", "tip"]'
        raise InputError(str(location), reason, hint)


def _build_reference_frame(
    location: _TableLocation, table: StationTable, camera: WorldCamera
) -> DatumReferenceFrame:
    if table.datums is None:
        return DatumReferenceFrame.from_image_axes(camera)
    datums_location = str(location.append_key("datums"))
    if len(table.datums) > MAX_DATUMS:
        reason = f"there are {len(table.datums):,} datums"
        raise InputError(datums_location, reason, f"Give up to {MAX_DATUMS}")
    pixels = table.datums[:, :2]
    nominals_mm = convert_to_complex(table.datums[:, 2:])
    valid_mask = camera.plane_map.is_in_valid_region(pixels)
    if not valid_mask.all():
        x, y = pixels[valid_mask.argmin()]
        reason = f"the datum at pixel ({x:g}, {y:g}) is outside the calibrated area"
        raise InputError(datums_location, reason, "Give each datum's pixel first")
    measured = [locate_point(camera, pixel, table.datum_sigma_px) for pixel in pixels]
    return DatumReferenceFrame.from_datums(datums_location, measured, nominals_mm)


def _build_region(location: _TableLocation, bounds: list[int], camera: WorldCamera) -> Region:
    region = Region("", *bounds)
    image_size = camera.plane_map.image_size
    is_empty = min(region.width, region.height) < 1
    if is_empty or (image_size and region.clip(np.array(image_size)) != region):
        reason = f"region {bounds} is not in the image"
        raise InputError(str(location), reason, "Give [x, y, width, height] in pixels")
    return region


def _select_class(location: _TableLocation, table: StudTable, camera: StationCamera) -> str | None:
    """Returns the stud's class, which is required if the model knows several kinds of stud."""
    refiners = camera.model.refiners if isinstance(camera.model, models.MultiObjectModel) else ()
    classes = [
        refiner.object_name
        for refiner in refiners
        if set(camera.keypoint_names) <= set(refiner.keypoints)
    ]
    if table.stud_class in classes or (table.stud_class is None and len(classes) < 2):
        return table.stud_class
    state = "missing" if table.stud_class is None else f"{table.stud_class!r}, which is no class"
    hint = f"Give {' or '.join(classes)}" if len(classes) > 1 else "Remove it"
    raise InputError(str(location), f"stud_class is {state}", hint)


def _build_stud(
    location: _TableLocation,
    table: StudTable,
    camera: StationCamera,
    frame: DatumReferenceFrame | None,
) -> StudSpecification:
    """Returns the specification of a stud. `frame` is None if the station has no datums."""
    length_mm = location.require_value("stud_length_mm", table.stud_length_mm)
    world_camera = camera.world_camera
    region = nominal = None
    if table.region is not None:
        region = _build_region(location, np.rint(table.region).astype(int).tolist(), world_camera)
    if table.nominal_mm is not None:
        if frame is None:
            reason = "nominal_mm is specified, but no datums define the drawing's axes"
            raise InputError(str(location), reason, "Add datums to the stud's station")
        nominal = UncertainVector(complex(*table.nominal_mm), np.zeros(1), np.zeros(0))
        position_mm = frame.locate_nominals(np.array(nominal.value)).item()
    elif region:  # the middle of the stud is taken to be at the region's centre
        centre_px = region.origin + (region.size - 1) / 2
        heights_mm = np.array([table.sheet_height_mm + length_mm / 2])
        position_mm = camera.locate_pixels(centre_px[None], heights_mm).item()
    else:
        reason = "nominal_mm is missing"
        raise InputError(str(location), reason, "Add it or, for a master's stud, a region")
    return StudSpecification(
        expected_base_mm=np.array([position_mm.real, position_mm.imag, table.sheet_height_mm]),
        region=region,
        class_name=_select_class(location, table, camera),
        nominal=nominal,
        length_mm=length_mm,
        length_tolerance_mm=location.require_value(
            "length_tolerance_mm", table.length_tolerance_mm
        ),
        sheet_tolerance_mm=location.require_value("sheet_tolerance_mm", table.sheet_tolerance_mm),
        position_tolerance_mm=table.position_tolerance_mm,
        tilt_tolerance_deg=table.lean_tolerance_deg,
    )


def _find_master_studs(
    table: StationTable, camera: StationCamera, master_directory: Path
) -> dict[str, StudTable]:
    """Returns a table for each stud of the master, numbered from the image's left to its right."""
    if not isinstance(camera.model, models.MultiObjectModel):
        reason = "a single-object model cannot list the master's studs"
        raise InputError(master_directory, reason, "Give each stud a table with its region")
    observation = camera.observe_capture(captures.photos_in(master_directory))
    detections = sorted(observation.extra_detections, key=lambda item: item.points_px[0, 0])
    if not detections:
        reason = f"no stud is found in the master, whose status is {observation.status}"
        raise InputError(master_directory, reason, "Use another master")
    studs = {}
    for number, detection in enumerate(detections, 1):
        low_px, high_px = detection.points_px.min(axis=0), detection.points_px.max(axis=0)
        region = np.append(low_px, high_px - low_px + 1)
        stud = StudTable.model_construct(region=region, stud_class=detection.class_name)
        studs[str(number)] = stud.inherit_keys(table)
    return studs


def _teach_nominals(station: StudStation, directories: Mapping[str, Path]) -> StudStation:
    """Returns `station` with each missing nominal measured on the master's captures.

    Where one camera sees a stud, the master's sheet height is taken to be exact.
    """
    master_studs = {
        name: dataclasses.replace(stud, sheet_tolerance_mm=0)
        for name, stud in station.studs.items()
    }
    cameras = [camera for camera in station.cameras if camera.name in directories]
    master_station = dataclasses.replace(station, cameras=cameras).replace_studs(master_studs)
    observations = [
        camera.observe_capture(captures.photos_in(directories[camera.name]))
        for camera in master_station.cameras
    ]
    studs = dict(station.studs)
    for name, measurement in master_station.measure_studs(observations)[0].items():
        if studs[name].nominal:
            continue
        position = measurement.position_mm
        if position is None or measurement.status == "unfamiliar":
            reason = f"the master's stud {name} has the status {measurement.status}"
            hint = "Check its region, or use another master"
            raise InputError(directories[cameras[0].name], reason, hint)
        studs[name] = dataclasses.replace(studs[name], nominal=position)
    return station.replace_studs(studs)


def _find_master_directories(directory: Path, cameras: list[StationCamera]) -> dict[str, Path]:
    """Returns the captures of a part's directory by camera name, or else the directory itself."""
    if (directory / cameras[0].name).is_dir():
        return {camera.name: directory / camera.name for camera in cameras}
    return {cameras[0].name: directory}


def _build_station(
    location: _TableLocation, table: StationTable, cameras: list[StationCamera]
) -> StudStation:
    frame = _build_reference_frame(location, table, cameras[0].world_camera)
    stud_tables, master_directories = table.studs, {}
    if table.master is not None:
        master_path = location.resolve_path("master", table.master)
        master_directories = _find_master_directories(master_path, cameras)
    if not stud_tables:
        if not master_directories:
            hint = "Add a table for each stud, a master, or triangulate_with"
            raise InputError(str(location), "studs is missing", hint)
        stud_tables = _find_master_studs(table, cameras[0], master_directories[cameras[0].name])
    datum_frame = None if table.datums is None else frame
    studs = {
        name: _build_stud(location.append_key(f"studs.{name}"), stud, cameras[0], datum_frame)
        for name, stud in stud_tables.items()
    }
    station = StudStation(cameras, frame).replace_studs(studs)
    untaught_names = [name for name, stud in studs.items() if stud.nominal is None]
    if untaught_names and master_directories:
        return _teach_nominals(station, master_directories)
    for name in untaught_names:
        if studs[name].position_tolerance_mm < math.inf:
            reason = f"stud {name} has a position tolerance but no nominal"
            raise InputError(str(location), reason, "Give it nominal_mm, or the station a master")
    return station


def _check_further_camera(
    location: _TableLocation, camera: StationCamera, earlier_cameras: list[StationCamera]
) -> None:
    """Raises `InputError` unless `camera` is another camera of the same calibration."""
    for other in earlier_cameras:
        if camera.world_camera.calibration is not other.world_camera.calibration:
            reason = f"the calibration is not that of station {other.name}"
            raise InputError(str(location), reason, "Calibrate both cameras into one file")
        if camera.world_camera.plane_map is other.world_camera.plane_map:
            reason = f"the camera is that of station {other.name}"
            raise InputError(str(location), reason, "Set camera to the name of its own")


def _add_foreign_studs(
    station: StudStation, studs: list[StudSpecification], nominals_mm: np.ndarray
) -> StudStation:
    """Returns `station` with those of the drawing's `studs` that are near it, but not its own.

    `nominals_mm` holds their [stud] complex nominals.
    """
    positions_mm = station.reference_frame.locate_nominals(nominals_mm)
    lengths_mm = np.array([stud.length_mm for stud in studs])
    own_mm = np.array([stud.expected_base_mm[:2] for stud in station.studs.values()])
    own_distances_mm, _ = scipy.spatial.KDTree(own_mm).query(convert_to_xy(positions_mm))
    corners_mm = np.concatenate([camera.field_corners_mm for camera in station.cameras])
    centre_mm = corners_mm.mean()
    is_near = np.abs(positions_mm - centre_mm) < np.abs(corners_mm - centre_mm).max() + lengths_mm
    foreign_studs = [
        dataclasses.replace(
            studs[index],
            expected_base_mm=np.append(
                convert_to_xy(positions_mm[index]), studs[index].sheet_height_mm
            ),
            region=None,
        )
        for index in np.flatnonzero(is_near & (own_distances_mm > _SAME_STUD_LENGTHS * lengths_mm))
    ]
    cameras = [dataclasses.replace(item, foreign_studs=foreign_studs) for item in station.cameras]
    return dataclasses.replace(station, cameras=cameras)


def _share_drawing(stations: Mapping[str, StudStation]) -> dict[str, StudStation]:
    """Returns the stations, which all have datums, with each other's studs as foreign ones."""
    stud_by_nominal = {
        np.round(stud.nominal.value): stud  # several stations may list one stud
        for station in stations.values()
        for stud in station.studs.values()
        if stud.nominal
    }
    studs = list(stud_by_nominal.values())
    nominals_mm = np.array([stud.nominal.value for stud in studs if stud.nominal], complex)
    return {name: _add_foreign_studs(item, studs, nominals_mm) for name, item in stations.items()}


def load(path: Path | str) -> dict[str, StudStation]:
    """Returns the stations by name, after opening their files and measuring any master parts.

    A table with `triangulate_with` becomes a further camera of the station that it names.
    """
    load_model = functools.cache(models.load)
    load_calibration = functools.cache(store.load)
    tables = read_station_tables(Path(path))
    locations = {name: _TableLocation(Path(path), f"stations.{name}") for name in tables}
    cameras_by_station = collections.defaultdict[str, list[StationCamera]](list)
    source_paths = [("Stations", Path(path))]
    for name in sorted(tables, key=lambda name: tables[name].triangulate_with is not None):
        table, location = tables[name], locations[name]
        model_path = models.find_model_file(location.resolve_path("model", table.model))
        model = load_model(model_path)
        calibration_path = location.resolve_path("calibration", table.calibration)
        calibration = load_calibration(calibration_path.resolve())
        source_paths += [("Calibration", calibration_path), ("Model", model_path)]
        if calibration.get_camera(table.camera).camera_centre_mm is None:
            hint = "Calibrate with --plane, --camera_height_mm or --raised"
            raise InputError(calibration_path, "the calibration lacks the camera's position", hint)
        _check_model(location, table, model)
        cameras = cameras_by_station[
            name if table.triangulate_with is None else table.triangulate_with
        ]
        camera = StationCamera(
            name=name,
            model=model,
            stereo=_build_stereo(location, table, model),
            world_camera=WorldCamera(calibration, table.camera),
            keypoint_names=table.keypoints,
            studs={},
            is_primary=not cameras,
        )
        if table.lights is not None:
            source_paths.append(("Lights", location.resolve_path("lights", table.lights)))
        _check_further_camera(location, camera, cameras)
        cameras.append(camera)
    stations = {
        name: _build_station(locations[name], tables[name], cameras)
        for name, cameras in cameras_by_station.items()
    }
    stations |= _share_drawing({n: stations[n] for n in stations if tables[n].datums is not None})
    return {
        name: dataclasses.replace(station, source_paths=source_paths)
        for name, station in stations.items()
    }
