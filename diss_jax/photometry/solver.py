"""Photometric stereo: each pixel's normal and albedo, from its intensities under known lights."""

import concurrent.futures
import functools
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np

from metrology_core.runtime.threads import count_available_cores

Method = Literal["robust", "least_squares"]
METHODS: tuple[str, ...] = get_args(Method)
_CHUNK_SAMPLES = 2**18  # fits the CPU cache; a fixed shape needs only one compilation

type _Solver = Callable[[np.ndarray], np.ndarray]  # [light, pixel] -> [3, pixel] scaled normals


def _build_solver(method: str, lights: np.ndarray, gains: np.ndarray) -> _Solver:
    if method == "least_squares":
        return functools.partial(np.matmul, (np.linalg.pinv(lights) * gains).astype(np.float32))
    from diss_jax.photometry import robust  # imports JAX, which only this method needs

    constants = (gains.astype(np.float32), lights.astype(np.float32))
    return lambda samples: np.asarray(robust.solve_scaled_normals(samples, *constants))


def solve_normals(
    photos: Sequence[np.ndarray] | np.ndarray,
    lights: np.ndarray,
    method: str = "robust",
    gains: np.ndarray | float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Solves Lambert's law at every pixel.

    Args:
        photos: Each light's [height, width] linear intensities, of any dtype.
        lights: [light, 3] unit vectors towards the lights.
        method: One of `METHODS`. `robust` rejects shadows and highlights, from four lights up.
        gains: [light] factors for the photos.

    Returns:
        [height, width, 3] unit normals, zero where every photo is black, and the [height, width]
        albedo.
    """
    solver = _build_solver(method, lights, np.broadcast_to(gains, len(lights)))
    flat_photos = [photo.ravel() for photo in photos]
    pixel_count = len(flat_photos[0])
    chunk_size = _CHUNK_SAMPLES // len(photos)
    normals = np.empty((pixel_count, 3), np.float32)
    albedo = np.empty(pixel_count, np.float32)

    def solve_chunk(start: int) -> None:
        chunk = slice(start, start + chunk_size)
        valid_count = min(chunk_size, pixel_count - start)
        samples = np.empty((len(flat_photos), chunk_size), np.float32)
        samples[:, valid_count:] = 0
        np.stack([photo[chunk] for photo in flat_photos], out=samples[:, :valid_count])
        scaled_normals = solver(samples)[:, :valid_count]
        albedo[chunk] = np.sqrt(np.einsum("cp,cp->p", scaled_normals, scaled_normals))
        np.divide(scaled_normals, np.maximum(albedo[chunk], 1e-12), out=normals[chunk].T)

    solve_chunk(0)  # before the threads start, since the first call may compile
    with concurrent.futures.ThreadPoolExecutor(count_available_cores()) as executor:
        list(executor.map(solve_chunk, range(chunk_size, pixel_count, chunk_size)))
    return normals.reshape(*photos[0].shape, 3), albedo.reshape(photos[0].shape)
