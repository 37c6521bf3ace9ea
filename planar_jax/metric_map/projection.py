"""The projection of a board point into the image, and its Jacobian, in JAX.

Board and plane coordinates are in pitches. Image coordinates are normalised: in half-diagonals from
the image centre. All parameters of one point form a vector, indexed by the slices below.
"""

import jax
import jax.numpy as jnp
import numpy as np

from metrology_core.runtime.padding import iterate_padded_indices

HOMOGRAPHY = slice(0, 8)  # image from plane, row-major; the ninth element is 1
DISTORTION_CENTRE = slice(8, 10)
DIVISION = slice(10, 11)  # the one-parameter division model, which describes even a fisheye
RADIAL = slice(11, 14)  # Brown's k1, k2 and k3
TANGENTIAL = slice(14, 16)  # Brown's p1 and p2
LENS = slice(0, 16)  # all of the above
CAMERA_CENTRE = slice(16, 19)  # the nadir's x and y, and the inverse camera height
BOARD_STRAIN = slice(19, 21)  # the printer's stretch and shear
POINT_OFFSET = slice(21, 23)  # this point's print error
POSE = slice(23, 26)  # x, y and rotation
TRANSLATION = slice(23, 25)
OUT_OF_PLANE = slice(26, 34)  # of one photo
TILTED_POSE = slice(34, 42)  # of one position, in all cameras' photos
PARAMETER_COUNT = 42

# Slices of OUT_OF_PLANE for a nominally flat board, as fractions of its radius. Leaving the plane
# changes its apparent scale, strain and perspective, and shifts and rotates it for each camera.
SCALE = slice(0, 1)
STRAIN = slice(1, 3)
PERSPECTIVE = slice(3, 5)
PARALLAX = slice(5, 8)

# Slices of OUT_OF_PLANE for a deliberately tilted board: its rigid motion between two cameras'
# exposures. PARALLAX is the component within the board's plane.
DEPTH_CHANGE = slice(0, 1)
TILT_CHANGE = slice(1, 3)  # radians
MOTION_INDICES = np.r_[DEPTH_CHANGE, TILT_CHANGE, PARALLAX]

# Slices of TILTED_POSE.
DEPTH = slice(0, 1)  # beyond the plane
TILT = slice(1, 3)  # the tangent of half the tilt about x and y (a Gibbs vector)
WARP = slice(3, 6)  # quadratic deflection: the coefficients of x², y² and xy
TILTED_STRAIN = slice(6, 8)  # added to BOARD_STRAIN

_CHUNK_SIZE = 2048  # points; a fixed shape compiles once


def _apply_strain(point: jax.Array, strain: jax.Array) -> jax.Array:
    """Returns the [2] point after a [2] stretch and shear."""
    return point + strain[0] * point * jnp.array([1, -1]) + strain[1] * point[::-1]


def _intersect_ray_with_plane(
    parameters: jax.Array, point_3d: jax.Array, tilt: jax.Array, depth: jax.Array
) -> jax.Array:
    """Returns the [2] plane point on the ray from the camera through a tilted board's [3] point."""
    axis = jnp.append(tilt, 0)
    cross_product = jnp.cross(axis, point_3d)
    point_3d += 2 * (cross_product + jnp.cross(axis, cross_product)) / (1 + axis @ axis)
    nadir = parameters[CAMERA_CENTRE][:2]
    inverse_camera_height = parameters[CAMERA_CENTRE][2]
    from_nadir = parameters[TRANSLATION] + point_3d[:2] - nadir
    return nadir + from_nadir / (1 + (point_3d[2] + depth) * inverse_camera_height)


def _transform_board_to_plane(
    parameters: jax.Array, nominal_point: jax.Array, board_radius: jax.Array, is_tilted: jax.Array
) -> jax.Array:
    """Returns the [2] plane coordinates of a [2] board point. `is_tilted` is 0.0 or 1.0."""
    flat_terms = parameters[OUT_OF_PLANE] * (1 - is_tilted)
    motion = parameters[OUT_OF_PLANE] * is_tilted
    tilted_terms = parameters[TILTED_POSE] * is_tilted
    parallax = parameters[OUT_OF_PLANE][PARALLAX]
    point = _apply_strain(
        nominal_point + parameters[POINT_OFFSET],
        parameters[BOARD_STRAIN] + tilted_terms[TILTED_STRAIN],
    )
    monomials = jnp.append(nominal_point**2, nominal_point.prod())
    deflection = tilted_terms[WARP] @ monomials / board_radius
    depth = 1 + flat_terms[PERSPECTIVE] @ point / board_radius
    point = (_apply_strain(point, flat_terms[STRAIN]) + flat_terms[SCALE] * point) / depth
    point += parallax[:2] * board_radius
    rotation = parameters[POSE][2] + parallax[2]
    point = jnp.cos(rotation) * point + jnp.sin(rotation) * point[::-1] * jnp.array([-1, 1])
    return _intersect_ray_with_plane(
        parameters,
        jnp.append(point, deflection),
        tilted_terms[TILT] + motion[TILT_CHANGE] / 2,
        (tilted_terms[DEPTH] + motion[DEPTH_CHANGE] * board_radius)[0],
    )


def _transform_plane_to_image(parameters: jax.Array, point: jax.Array) -> jax.Array:
    """Returns [2] normalised image coordinates: homography, division model, then Brown model."""
    homography = parameters[HOMOGRAPHY]
    depth = homography[6:8] @ point + 1
    ray = jnp.stack(
        [homography[0:2] @ point + homography[2], homography[3:5] @ point + homography[5]]
    )
    ray -= parameters[DISTORTION_CENTRE] * depth
    discriminant = depth**2 - 4 * parameters[DIVISION][0] * (ray @ ray)
    centred = 2 * ray / (depth + jnp.sqrt(jnp.maximum(discriminant, 1e-12)))
    k1, k2, k3 = parameters[RADIAL]
    tangential = parameters[TANGENTIAL][::-1]
    r2 = centred @ centred
    gain = 1 + r2 * (k1 + r2 * (k2 + r2 * k3)) + 2 * tangential @ centred
    return parameters[DISTORTION_CENTRE] + gain * centred + r2 * tangential


@jax.jit
@jax.vmap
def _project_with_jacobian(
    parameters: jax.Array, nominal_point: jax.Array, board_radius: jax.Array, is_tilted: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def project_point(parameters: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        plane_point = _transform_board_to_plane(parameters, nominal_point, board_radius, is_tilted)
        image_point = _transform_plane_to_image(parameters, plane_point)
        return image_point, (image_point, plane_point)

    jacobian, (image_point, plane_point) = jax.jacrev(project_point, has_aux=True)(parameters)
    return image_point, jacobian, plane_point


def project_points(
    parameters: np.ndarray,
    nominal_points: np.ndarray,
    board_radii: np.ndarray,
    is_tilted: np.ndarray | bool = False,
) -> list[np.ndarray]:
    """Projects board points into the image, in float64 on the host.

    Args:
        parameters: [point, PARAMETER_COUNT].
        nominal_points: [point, 2] coordinates on an error-free board, in pitches.
        board_radii: [point] the RMS radius of each point's board, in pitches.
        is_tilted: [point] whether that board is deliberately tilted.

    Returns:
        [point, 2] normalised image coordinates, their [point, 2, PARAMETER_COUNT] Jacobians, and
        [point, 2] plane coordinates in pitches.
    """
    point_count = len(parameters)
    tilt_flags = np.broadcast_to(is_tilted, point_count).astype(float)
    inputs = (parameters, nominal_points, board_radii, tilt_flags)
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        chunks = [
            jax.device_get(_project_with_jacobian(*(array[indices] for array in inputs)))
            for indices in iterate_padded_indices(point_count, _CHUNK_SIZE)
        ]
    return [np.concatenate(outputs)[:point_count] for outputs in zip(*chunks, strict=True)]


def precompile_projection() -> None:
    """Compiles `project_points` ahead of its first use."""
    project_points(np.zeros((1, PARAMETER_COUNT)), np.zeros((1, 2)), np.ones(1))
