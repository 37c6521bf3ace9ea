"""Renders a calibration's report: its photos, its expected errors and how to reduce them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.ndimage
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from metrology_core.reporting.html_report import (
    EmbeddedImage,
    Header,
    Section,
    Source,
    write_html_report,
)
from planar_jax.calibration.calibrate import CalibrationResult
from planar_jax.calibration.distances import Calibration
from planar_jax.plane_map import PlaneMap, make_grid
from planar_jax.reports.accuracy import format_expected_errors, rate_calibration

_TITLE = "Calibration"
_MAX_ARROWS = 2500

# Beyond each of these thresholds, the report recommends an improvement.
_MAX_RELATIVE_PITCH_SIGMA = 1e-4
_MAX_STRAIN_SIGMA = 2e-4
_MAX_BLUR_FRACTION = 0.2
_MIN_COVERAGE = 0.9


def build_photo_table(result: CalibrationResult) -> list[list[str]]:
    """Returns a header, and a row with the outcome of each photo."""
    fit = result.fit
    photo_indices = {
        (photo.camera, photo.name): index for index, photo in enumerate(fit.problem.photos)
    }
    table = [["Photo", "Points", "Outliers", "Residual, px", "Outcome"]]
    for photo in result.photos:
        if not photo.grid:
            table.append([photo.name, "0", "", "", f"not used: {photo.note}"])
            continue
        photo_mask = fit.problem.point_photos == photo_indices[photo.camera, photo.name]
        residuals_px = fit.residuals_px[photo_mask & fit.inlier_mask]
        if len(residuals_px):
            rms_cell = f"{np.sqrt(np.square(residuals_px).sum(axis=1).mean()):.2g}"
            outcome = "used for the lens" if photo.is_tilted else "used"
        else:
            rms_cell = ""
            outcome = "not used: all outliers"
        if photo.note:
            outcome += f" ({photo.note})"
        outlier_count = photo_mask.sum() - len(residuals_px)
        table.append([photo.name, str(len(photo.grid)), str(outlier_count), rms_cell, outcome])
    return table


def _compute_sigma_grid(camera: PlaneMap) -> tuple[np.ndarray, np.ndarray]:
    """Returns [column, row] sigmas in mm of the distance from a central pixel, and that [2] pixel.

    The sigmas exclude the pitch's uncertainty, and are NaN outside the valid region.
    """
    grid_shape = tuple(np.array(camera.valid_region_mask.shape) // 4)
    pixels = make_grid(camera.low_px, camera.high_px, grid_shape).reshape(-1, 2)
    valid_pixels = pixels[camera.is_in_valid_region(pixels)]
    centroid_distances = np.linalg.norm(valid_pixels - valid_pixels.mean(axis=0), axis=1)
    centre_px = valid_pixels[centroid_distances.argmin()]
    calibration = Calibration((camera,), scale_sigma=0, plane_description="", metadata={})
    distances = calibration.distance(np.broadcast_to(centre_px, pixels.shape), pixels)
    return distances.sigma_mm.reshape(grid_shape), centre_px


def _format_peak_location(camera: PlaneMap, values: np.ndarray) -> str:
    """Returns the pixel of the maximum of a [column, row] grid over the image, as text."""
    pixels = make_grid(camera.low_px, camera.high_px, values.shape).reshape(-1, 2)
    x, y = pixels[np.nanargmax(values)].clip(0)
    return f"pixel ({x:.0f}, {y:.0f})" + (f" of {camera.name}" if camera.name else "")


def build_recommendations(result: CalibrationResult) -> list[str]:
    """Returns what to measure and to photograph next, most useful first."""
    fit = result.fit
    edge_bias = result.calibration.edge_bias
    has_masters = bool(edge_bias.blur_px)
    recommendations = []
    if result.scale.relative_sigma > _MAX_RELATIVE_PITCH_SIGMA and not has_masters:
        recommendations.append(
            f"The pitch's uncertainty adds {100 * result.scale.relative_sigma:.2g} mm to the "
            "standard deviation of every 100 mm, and no photo can lower it. Measure the longest "
            "row and column, or use a certified board, and give --pitch_mm and --pitch_sigma_mm."
        )
    if len(fit.problem.layout.poses) == 1:
        recommendations.append(
            "One position cannot tell the board's errors from the lens's: slide the board, and "
            "add about ten overlapping photos."
        )
    elif not len(fit.problem.board_points):
        recommendations.append(
            "To solve the board's misprint, show the whole of a board of up to 1,200 points, or "
            "use a ChArUco board."
        )
    if fit.strain_sigmas.max() > _MAX_STRAIN_SIGMA:
        recommendations.append(
            "To solve the printer's stretch, add overlapping photos with the board turned by "
            "45 and 90 degrees."
        )
    if not has_masters and edge_bias.blur_fraction > _MAX_BLUR_FRACTION:
        recommendations.append(
            f"Edges may be off by {edge_bias.blur_fraction:.1f} of their blur, as gamma and "
            "overexposure move them. To gauge parts more closely, add --masters."
        )
    for camera in result.calibration.cameras:
        coverage = camera.valid_region_mask.mean()
        if coverage < _MIN_COVERAGE:
            is_uncalibrated = np.pad(~camera.valid_region_mask, 1)
            distances = scipy.ndimage.distance_transform_edt(is_uncalibrated)[1:-1, 1:-1]
            recommendations.append(
                f"{coverage:.0%} of the image is calibrated. To widen that, photograph the board "
                f"around {_format_peak_location(camera, distances)}."
            )
        sigmas_mm, _ = _compute_sigma_grid(camera)
        recommendations.append(
            f"Apart from the pitch, expect {np.nanmedian(sigmas_mm):.2g} mm, and up to "
            f"{np.nanmax(sigmas_mm):.2g} mm near {_format_peak_location(camera, sigmas_mm)}. "
            "A photo of the board there helps most."
        )
    return recommendations


def _draw_vectors(axes: Axes, points: np.ndarray, vectors: np.ndarray, unit: str) -> None:
    """Draws a sample of [point, 2] `vectors` as arrows at [point, 2] `points`, with a key."""
    sample = np.random.default_rng(0).permutation(len(points))[:_MAX_ARROWS]
    rms_length = np.sqrt(np.square(vectors).sum(axis=1).mean())
    key_length = float(f"{2 * rms_length + 1e-12:.1g}")
    scale = key_length * max(np.sqrt(len(sample)), 12)
    arrows = axes.quiver(
        *points[sample].T, *vectors[sample].T, angles="xy", scale=scale, width=0.002
    )
    axes.quiverkey(arrows, 0.95, 1.04, key_length, f"{key_length:g} {unit}", labelpos="W")


def _format_minor_tick(value: float, _position: int) -> str:
    """Returns a label only for the ticks at 2 and 5 times a power of ten."""
    return f"{value:g}" if f"{value:.0e}"[0] in "25" else ""


def _plot_camera(result: CalibrationResult, camera_index: int) -> EmbeddedImage:
    """Returns one camera's plots of coverage, residuals and expected error."""
    fit = result.fit
    camera = result.calibration.cameras[camera_index]
    camera_mask = fit.problem.point_cameras == camera_index
    inlier_mask = camera_mask & fit.inlier_mask
    inlier_pixels = fit.problem.pixels[inlier_mask]
    outlier_pixels = fit.problem.pixels[camera_mask & ~fit.inlier_mask]
    residuals_px = fit.residuals_px[inlier_mask]
    extent = (camera.low_px[0], camera.high_px[0], camera.high_px[1], camera.low_px[1])
    column_count, row_count = camera.valid_region_mask.shape
    aspect = float(np.clip(row_count / column_count, 0.4, 1.3))
    figure = Figure(figsize=(10.8, 9.2 * aspect + 1))
    figure.subplots_adjust(left=0.06, right=0.98, top=0.95, bottom=0.07, wspace=0.2, hspace=0.22)
    (coverage_axes, residual_axes), (sigma_axes, histogram_axes) = figure.subplots(2, 2)

    coverage_axes.imshow(camera.valid_region_mask.T, extent=extent, cmap="gray", vmin=-3, vmax=1)
    colours = fit.problem.point_photos[inlier_mask] % 10
    coverage_axes.scatter(*inlier_pixels.T, c=colours, cmap="tab10", s=4, lw=0, vmin=0, vmax=9)
    coverage_axes.plot(*outlier_pixels.T, "rx", markersize=5)

    _draw_vectors(residual_axes, inlier_pixels, residuals_px, "px")

    sigmas_mm, centre_px = _compute_sigma_grid(camera)
    sigmas_um = np.maximum(1000 * sigmas_mm.T, 200 * np.nanmedian(sigmas_mm))
    sigma_image = sigma_axes.imshow(sigmas_um, extent=extent, norm="log")
    colour_bar = figure.colorbar(sigma_image, ax=sigma_axes, format="%g", fraction=0.04, pad=0.02)
    colour_bar.ax.yaxis.set_minor_formatter(FuncFormatter(_format_minor_tick))
    sigma_axes.plot(*centre_px, "w+")

    for axes, title in (
        (coverage_axes, "Coverage"),
        (residual_axes, "Residuals"),
        (sigma_axes, "Expected error, µm"),
    ):
        axes.set(xlim=extent[:2], ylim=extent[2:], aspect="equal")
        axes.set_title(title, loc="left")

    histogram_axes.hist(residuals_px, 41, histtype="step", label=["x", "y"])
    histogram_axes.set_title("Residuals, px", loc="left")
    histogram_axes.locator_params(nbins=5)
    histogram_axes.legend()
    caption = (
        "Axes are in pixels. Grey lies outside the calibrated area, colours are photos and crosses "
        "are outliers. Residuals should show no pattern. The expected error is one standard "
        "deviation of the distance from the white cross, apart from the pitch's."
    )
    return EmbeddedImage.from_figure(figure, caption)


def _plot_board_point_offsets(result: CalibrationResult) -> EmbeddedImage:
    problem = result.fit.problem
    figure = Figure(figsize=(5.4, 4))
    axes = figure.add_axes(
        (0.12, 0.13, 0.85, 0.78), xlabel="i", ylabel="j", aspect="equal", xmargin=0.1, ymargin=0.1
    )
    offsets_percent = 100 * result.fit.parameters[problem.layout.board_point_offsets]
    _draw_vectors(axes, problem.board_points, offsets_percent, "% of the pitch")
    axes.invert_yaxis()
    return EmbeddedImage.from_figure(figure, "Each printed point's offset from the lattice.")


def _build_board_sections(result: CalibrationResult) -> list[Section]:
    sections = [
        Section("What to do next", items=build_recommendations(result)),
        *(
            Section(f"Camera {camera.name}".strip(), images=[_plot_camera(result, index)])
            for index, camera in enumerate(result.calibration.cameras)
        ),
    ]
    if len(result.fit.problem.board_points):
        sections.append(Section("The board's misprint", images=[_plot_board_point_offsets(result)]))
    return [*sections, Section("Photos", table=build_photo_table(result))]


def write_report(
    path: Path | str,
    result: CalibrationResult | Calibration,
    extra_sections: Sequence[Section] = (),
    tolerance_mm: float | None = None,
    sources: Sequence[Source] = (),
) -> None:
    """Writes the HTML report, which opens with the tolerance that the calibration is good for.

    Args:
        path: The report.
        result: A board's result, or a calibration from master parts alone.
        extra_sections: Follow the summary.
        tolerance_mm: The tolerance, either way, that the calibration must be good enough for.
        sources: The files to name.
    """
    calibration = result if isinstance(result, Calibration) else result.calibration
    rating = rate_calibration(calibration, tolerance_mm)
    summary = (
        f"{format_expected_errors(calibration)} "
        f"The measured plane is {calibration.plane_description}."
    )
    sections = [Section("Summary", summary, facts=[*calibration.metadata.items()]), *extra_sections]
    if not isinstance(result, Calibration):
        sections += _build_board_sections(result)
    header = Header(rating.verdict, rating.headline, sources, rating.text)
    write_html_report(Path(path), _TITLE, sections, header)
