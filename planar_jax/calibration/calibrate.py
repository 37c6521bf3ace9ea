"""Creates a calibration from the board points detected in photos."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metrology_core.console import format_count
from metrology_core.errors import InputError
from planar_jax.boards.duplicates import exclude_duplicates
from planar_jax.boards.numbering import match_numbering_between_cameras
from planar_jax.boards.patterns import (
    BoardObservation,
    find_observation,
    get_grid_points,
    group_by_camera,
)
from planar_jax.boards.scale import Scale
from planar_jax.calibration import drift
from planar_jax.calibration.distances import Calibration, EdgeBias, ReferenceBoard
from planar_jax.calibration.heights import Heights
from planar_jax.calibration.pitch_ratio import check_pitch_ratio
from planar_jax.metric_map.fitting import Fit
from planar_jax.metric_map.map_sampling import build_plane_maps
from planar_jax.metric_map.solver import solve_metric_map

MAX_CAMERAS = 16
DEFAULT_MLP_STEPS = 5000
_MIN_BLUR_FRACTION = 0.05
_MIN_TILTED_PHOTOS = 3


@dataclasses.dataclass(frozen=True)
class CalibrationResult:
    """A calibration, with the inputs and the fit that produced it.

    Attributes:
        calibration: The object that measures.
        photos: All input photos, including unused ones.
        fit: The solved problem, with the residuals and the board's print errors.
        scale: The specified dimensions of the board.
    """

    calibration: Calibration
    photos: list[BoardObservation]
    fit: Fit
    scale: Scale


def with_plane(
    photos: Sequence[BoardObservation], plane: Sequence[Path | str]
) -> list[BoardObservation]:
    """Returns the photos of the positions named in `plane`, then the others marked as tilted.

    A position is named by any one camera's photo of it, or by the name that those photos share.
    """
    flat_positions = dict.fromkeys(find_observation(photos, name).position for name in plane)
    flat_photos = [
        photo for position in flat_positions for photo in photos if photo.position == position
    ]
    tilted_photos = [
        dataclasses.replace(photo, is_tilted=True)
        for photo in photos
        if photo.position not in flat_positions
    ]
    for camera in group_by_camera(photos):
        tilted_count = sum(bool(photo.grid) for photo in tilted_photos if photo.camera == camera)
        if tilted_count < _MIN_TILTED_PHOTOS:
            reason = (
                f"at least {_MIN_TILTED_PHOTOS} other photos must show the board tilted, and the "
                f"count is {tilted_count}" + (f" for camera {camera}" if camera else "")
            )
            raise InputError("--plane", reason, "Add them, or leave out --plane")
    return [*flat_photos, *tilted_photos]


def _describe_plane(fit: Fit) -> str:
    has_several_positions = fit.problem.flat_position_count > 1
    photos = "photos" if has_several_positions else "photo"
    undetectable_error = "a lift in all of them" if has_several_positions else "a tilt"
    return (
        f"the board's printed face, as it lay in the {photos}. Whatever stands higher or lower is "
        "measured too large or too small, by about its height over the camera's; neither the "
        f"board's own thickness nor {undetectable_error} can be detected"
    )


def _describe_print_errors(fit: Fit, pitch_mm: float) -> str:
    offsets = fit.parameters[fit.problem.layout.board_point_offsets]
    if not offsets.size:
        return "these photos cannot show the printed points' own errors, so none are corrected"
    return (
        f"the printed points are off by {offsets.std() * pitch_mm:.2g} mm RMS, which is corrected"
    )


def _build_metadata(fit: Fit, scale: Scale, photos: Sequence[BoardObservation]) -> dict[str, str]:
    """Returns the human-readable summary that is stored with the calibration."""
    pitch_mm = scale.mean_pitch_mm
    residuals_px = fit.compute_leave_one_out_residuals_px(fit.posterior)
    rms_px = np.sqrt(np.square(residuals_px).sum(axis=1).mean())
    stretch, shear = 2 * (fit.parameters[fit.problem.layout.board_strain] + [scale.stretch, 0])
    stretch_sigma, shear_sigma = 2 * fit.strain_sigmas
    photo_count = format_count(len(fit.problem.photos), "photo")
    outlier_count = format_count((~fit.inlier_mask).sum(), "outlier")
    pitch_origin = "as stated"
    if scale.pitch_sigma_mm is None:
        pitch_origin = "where the ± is the default for an office printer; give --pitch_sigma_mm"
    metadata = {
        "Model": "the metric map",
        "Points": f"{fit.inlier_mask.sum():,} in {photo_count}, and {outlier_count}",
        "Held-out residual": f"{rms_px:.2g} px RMS",
        "Smoothness": (
            "besides perspective and the usual lens terms, the map follows ripples that repeat up "
            f"to about {fit.prior.cutoff_frequency:.1f} times across the image"
        ),
        "Pitch": f"{pitch_mm:.6g} ± {scale.relative_sigma * pitch_mm:.2g} mm, {pitch_origin}",
        "Stretch of x against y": f"{stretch:+.4%} ± {stretch_sigma:.4%}",
        "Shear": f"{shear:+.4%} ± {shear_sigma:.4%}",
        "Misprint": _describe_print_errors(fit, pitch_mm),
    }
    layout_notes = {note for photo in photos for note in photo.note.split("; ") if "layout" in note}
    if layout_notes:
        metadata["Board"] = "; ".join(sorted(layout_notes))
    return metadata


def _estimate_print_scale_sigma(fit: Fit) -> float:
    """Returns the relative scale error from print errors that were not estimated.

    It assumes that all photos show the same part of the board.
    """
    problem = fit.problem
    if len(problem.board_points):
        return 0
    grids = get_grid_points(problem.photos)
    second_moment = np.median([len(grid) * grid.pixels.var(axis=0).sum() for grid in grids])
    return fit.prior.noise_px * np.sqrt((1 - 1 / problem.flat_position_count) / second_moment)


def _compute_median_edge_shift(photos: Sequence[BoardObservation]) -> float | None:
    shifts = [photo.edge_shift for photo in photos if photo.grid and photo.edge_shift is not None]
    return float(np.median(shifts)) if shifts else None


def _estimate_edge_bias(edge_shift: float | None) -> EdgeBias:
    if edge_shift is None:
        return EdgeBias()
    return EdgeBias(float(np.hypot(drift.BACKLIT_BIAS_FACTOR * edge_shift, _MIN_BLUR_FRACTION)))


def _build_reference_board(fit: Fit, scale: Scale, edge_shift: float | None) -> ReferenceBoard:
    stretch, shear = fit.parameters[fit.problem.layout.board_strain]
    axes_mm = scale.pitches_mm[:, None] * [[1 + stretch, shear], [shear, 1 - stretch]]
    strain_sigma = float(fit.strain_sigmas.max())
    photos = fit.problem.photos
    radii = [photo.dot_size.radius for photo in photos if photo.dot_size]
    dot_radius = float(np.median(radii)) if radii else None
    return ReferenceBoard(
        photos[0].board, axes_mm, strain_sigma, edge_shift=edge_shift, dot_radius=dot_radius
    )


def calibrate(
    photos: Sequence[BoardObservation],
    scale: Scale | float,
    model: str = "map",
    steps: int = DEFAULT_MLP_STEPS,
    heights: Heights | None = None,
) -> CalibrationResult:
    """Fits the map from pixels to the plane, and returns the calibration with its fit.

    Args:
        photos: From `detect_photos` or `read_points`, optionally through `with_plane`.
        scale: The board's pitch in mm, or a `Scale` with all of its known dimensions.
        model: `map`, or `mlp` to also train the paper's network, which then gives the distances.
        steps: The number of training steps for `mlp`.
        heights: The camera's height and the board's thickness, if known.

    Raises:
        InputError: The photos do not show one plane, or do not fit a smooth map.
    """
    heights = heights or Heights()
    heights.check_inputs(photos, model)
    scale = scale if isinstance(scale, Scale) else Scale(scale)
    if model not in ("map", "mlp"):
        raise InputError("model", f"{model!r} is not known", "Give map or mlp")
    camera_count = len({photo.camera for photo in photos if photo.grid})
    if not 1 <= camera_count <= MAX_CAMERAS:
        reason = f"the board is detected by {camera_count} cameras"
        raise InputError("photos", reason, f"Give the photos of 1 to {MAX_CAMERAS} cameras")

    scale = scale.convert_to_index_steps(photos)

    # The first fit includes duplicates, so that a board lifted in place is still rejected.
    all_photos = match_numbering_between_cameras(photos)
    fit = solve_metric_map(all_photos, scale)
    photos = exclude_duplicates(all_photos)
    if len(get_grid_points(photos)) < len(fit.problem.photos):
        fit = solve_metric_map(match_numbering_between_cameras(photos), scale)

    cameras = tuple(build_plane_maps(fit, scale.mean_pitch_mm))
    check_pitch_ratio(fit, cameras)
    edge_shift = _compute_median_edge_shift(photos)
    calibration = Calibration(
        cameras=cameras,
        scale_sigma=float(np.hypot(scale.relative_sigma, _estimate_print_scale_sigma(fit))),
        plane_description=_describe_plane(fit),
        metadata=_build_metadata(fit, scale, photos),
        edge_bias=_estimate_edge_bias(edge_shift),
        reference_board=_build_reference_board(fit, scale, edge_shift),
        is_scale_sigma_specified=scale.pitch_sigma_mm is not None,
    )
    calibration = heights.apply_to_calibration(calibration)
    if model == "mlp":
        from planar_jax.calibration.network_training import train_network

        calibration = train_network(calibration, fit, scale.mean_pitch_mm, steps)
    return CalibrationResult(calibration, photos, fit, scale)
