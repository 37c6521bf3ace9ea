"""Renders frames with rigid pegs and with rings of any size, and writes their labels."""

import cv2
import numpy as np

from diss_jax.labels import LabelledImage, coco
from tests.helpers import save_image

FRAME_SIZE = (190, 128)
CLASSES = ("peg", "ring")
KEYPOINTS = ("base", "tip", "centre")
CLASS_KEYPOINT_MASK = np.array([[True, True, False], [False, False, True]])
_CELL_CENTRES_PX = np.array([(x, y) for y in (32, 96) for x in (32, 95, 158)])


def render_scene(seed, class_indices):
    """Returns a grey frame with up to six objects of these classes, and its labels."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(FRAME_SIZE[::-1])
    grey = 0.45 + 0.03 * cv2.resize(rng.standard_normal((6, 8)), FRAME_SIZE)
    points_px = np.full((len(class_indices), len(KEYPOINTS), 2), np.nan)
    boxes_px = np.full((len(class_indices), 4), np.nan)

    def render_disc(centre_px, radius_px):
        return np.clip(radius_px - np.hypot(x - centre_px[0], y - centre_px[1]), 0, 1)

    centres_px = rng.permutation(_CELL_CENTRES_PX) + rng.uniform(-6, 6, (6, 2))
    for index, (class_index, centre_px) in enumerate(zip(class_indices, centres_px, strict=False)):
        if CLASSES[class_index] == "peg":
            half_axis_px = rng.uniform((-3, -15), (3, -12))
            base_px, tip_px = centre_px - half_axis_px, centre_px + half_axis_px
            grey += 0.35 * render_disc(base_px, 9) - 0.3 * render_disc(tip_px, 6)
            points_px[index, :2] = base_px, tip_px
        else:
            radius_px = np.exp(rng.uniform(np.log(7), np.log(22)))
            grey -= 0.3 * (
                render_disc(centre_px, radius_px) - render_disc(centre_px, radius_px / 2)
            )
            points_px[index, 2] = centre_px
            boxes_px[index] = *(centre_px - radius_px), *(centre_px + radius_px)
    image = np.uint8(255 * np.clip(grey + rng.normal(0, 0.01, x.shape), 0, 1))
    class_array = np.array(class_indices, int)
    return image, LabelledImage.from_points(
        f"{seed}.png", FRAME_SIZE, points_px, class_array, boxes_px
    )


def write_scenes(directory, class_indices_by_seed):
    """Writes the frames and `labels.json`, and returns the path of that file."""
    labels = []
    for seed, class_indices in class_indices_by_seed.items():
        image, label = render_scene(seed, class_indices)
        save_image(directory / label.image_name, image)
        labels.append(label)
    path = directory / "labels.json"
    coco.write_coco_images(path, CLASSES, KEYPOINTS, labels, CLASS_KEYPOINT_MASK, "labels")
    return path
