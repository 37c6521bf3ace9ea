"""Photometric stereo by iteratively reweighted least squares, robust to shadows and highlights."""

import jax
import jax.numpy as jnp
import numpy as np

_ITERATION_COUNT = 12
_SHADOW_THRESHOLD = 0.35  # as a fraction of a pixel's mean intensity
_HIGHLIGHT_SCALE_RATIO = 0.6  # positive residuals are down-weighted sooner than negative ones
# The next two are interpolated over the light count: more lights allow stricter rejection.
_LIGHT_COUNTS = (8, 32)
_RESIDUAL_SCALES = (0.12, 0.05)  # the residual, in albedos, that quarters a sample's weight
_GRAZING_COSINES = (0.15, 0.45)  # below this, real surfaces are darker than Lambert's law
_PRECISION = jax.lax.Precision.HIGHEST
_UPPER_ROWS, _UPPER_COLUMNS = np.triu_indices(3)


def _solve_weighted(intensities: jax.Array, lights: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns the [3, pixel] weighted least-squares solution for [light, pixel] intensities."""
    products = lights[:, _UPPER_ROWS] * lights[:, _UPPER_COLUMNS]
    xx, xy, xz, yy, yz, zz = jnp.matmul(products.T, weights, precision=_PRECISION)
    x, y, z = jnp.matmul(lights.T, weights * intensities, precision=_PRECISION)
    # Cramer's rule, since `linalg.solve` is slow on so many small systems.
    cofactor_xx = yy * zz - yz**2
    cofactor_xy = xz * yz - xy * zz
    cofactor_xz = xy * yz - xz * yy
    cofactor_yy = xx * zz - xz**2
    cofactor_yz = xy * xz - xx * yz
    cofactor_zz = xx * yy - xy**2
    numerators = jnp.stack(
        [
            cofactor_xx * x + cofactor_xy * y + cofactor_xz * z,
            cofactor_xy * x + cofactor_yy * y + cofactor_yz * z,
            cofactor_xz * x + cofactor_yz * y + cofactor_zz * z,
        ]
    )
    determinant = xx * cofactor_xx + xy * cofactor_xy + xz * cofactor_xz
    return numerators / determinant


@jax.jit
def solve_scaled_normals(samples: jax.Array, gains: jax.Array, lights: jax.Array) -> jax.Array:
    """Returns [3, pixel] normals times albedos.

    Args:
        samples: [light, pixel] linear intensities.
        gains: [light] factors for `samples`.
        lights: [light, 3] unit vectors towards the lights.
    """
    light_count = len(lights)
    intensities = samples * gains[:, None]
    mean = jnp.matmul(jnp.full(light_count, 1 / light_count), intensities, precision=_PRECISION)
    # The initial fit down-weights samples that are far darker or brighter than the mean.
    relative = intensities / (mean + 1e-9)[None]
    shadow_weights = jnp.clip(relative / _SHADOW_THRESHOLD, 0, 1) ** 4 + 1e-3
    solution = _solve_weighted(intensities, lights, shadow_weights / (1 + relative**2 / 2))
    residual_scale = np.interp(light_count, _LIGHT_COUNTS, _RESIDUAL_SCALES)
    grazing_cosine = np.interp(light_count, _LIGHT_COUNTS, _GRAZING_COSINES)
    for _ in range(_ITERATION_COUNT):
        albedo = (jnp.sqrt(solution[0] ** 2 + solution[1] ** 2 + solution[2] ** 2) + 1e-9)[None]
        cosines = jnp.matmul(lights, solution, precision=_PRECISION) / albedo
        residuals = intensities / albedo - cosines
        residuals = jnp.maximum(residuals / _HIGHLIGHT_SCALE_RATIO, -residuals) / residual_scale
        weights = (jnp.clip(cosines / grazing_cosine, 0, 1) / (1 + residuals**2)) ** 2
        # No weight is zero, since only two lights may reach a pixel.
        solution = _solve_weighted(intensities, lights, shadow_weights * (weights + 1e-3))
    return solution
