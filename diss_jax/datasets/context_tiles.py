"""Tiles of large labelled frames, from which the detector learns to reject the background."""

from collections.abc import Iterator

import cv2
import numpy as np

from diss_jax import geometry
from diss_jax.datasets.examples import Example, ExampleGenerator, Frame, FrameStream

_TARGET_TILE_COUNT = 400  # over all frames, so fewer frames give more tiles per frame
_MIN_TILES_PER_FRAME = 2
_MAX_TILES_PER_FRAME = 16


def sample_background_centres(image: np.ndarray, count: int, cell_px: int, seed: int) -> np.ndarray:
    """Returns up to [count, 2] grid cell centres in pixels, sampled by squared edge strength."""
    image_size = geometry.get_image_size(image)
    grid_size = -(-image_size // cell_px)
    edges = np.abs(cv2.Laplacian(image, cv2.CV_32F)).sum(axis=-1)
    cell_edges = cv2.resize(edges, grid_size.tolist(), interpolation=cv2.INTER_AREA).ravel()
    weights = cell_edges**2.0 + 1e-6
    cell_indices = np.random.default_rng(seed).choice(
        len(weights), min(count, len(weights)), replace=False, p=weights / weights.sum(dtype=float)
    )
    rows, columns = np.divmod(cell_indices, grid_size[0])
    return (np.stack([columns, rows], axis=-1) + 0.5) / grid_size * image_size


def _generate_tiles(
    frame: Frame, tile_count: int, crop_config: geometry.CropConfig, seed: int
) -> Iterator[Example]:
    """Yields a tile centred on the object, then background tiles."""
    scale = crop_config.scale * crop_config.search_scale
    scaled, scaled_from_image = geometry.downscale_image(frame.image, scale)
    object_centre_px = geometry.compute_box_centre(scaled_from_image(frame.points_px))
    background_centres_px = sample_background_centres(
        scaled, tile_count - 1, crop_config.input_px // 2, seed
    )
    for centre_px in (object_centre_px, *background_centres_px):
        tile, origin_px = geometry.crop_image(scaled, centre_px, crop_config.input_px)
        yield Example.from_crop(frame, tile, scaled_from_image.translate(-origin_px))


def create_context_generator(
    frames: FrameStream, frame_count: int, crop_config: geometry.CropConfig
) -> tuple[int, ExampleGenerator]:
    """Returns the maximum number of tiles of `frames`, and a generator of the tiles."""
    tiles_per_frame = int(
        np.clip(_TARGET_TILE_COUNT // frame_count, _MIN_TILES_PER_FRAME, _MAX_TILES_PER_FRAME)
    )

    def generate_examples() -> Iterator[Example]:
        for index, frame in enumerate(frames()):
            yield from _generate_tiles(frame, tiles_per_frame, crop_config, seed=index)

    return frame_count * tiles_per_frame, generate_examples
