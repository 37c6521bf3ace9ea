"""Re-encodes test images in the formats that other cameras and programs write."""

import numpy as np
import PIL.Image

from metrology_core.images import convert_to_unit_range, read_photo
from tests.helpers import save_image

# name -> (suffix, white level, Pillow mode)
ENCODINGS = {
    "jpeg": (".JPG", 255, None),
    "bmp": (".bmp", 255, "RGB"),
    "palette": (".png", 255, "P"),
    "alpha": (".tif", 255, "RGBA"),
    "twelve": (".tiff", 4095, None),
    "twelve_high": (".png", 4095 * 16, None),
    "sixteen": (".png", 65535, None),
}


def reencode_images(encoding, paths, output_directory):
    """Returns `output_directory`, with the images and typical operating system metadata files."""
    suffix, white_level, mode = ENCODINGS[encoding]
    output_directory.mkdir(parents=True)
    for path in paths:
        output_path = output_directory / (path.stem + suffix)
        pixels = np.rint(white_level * convert_to_unit_range(read_photo(path)))
        if white_level > 255:
            save_image(output_path, pixels.astype(np.uint16))
        else:
            image = PIL.Image.fromarray(np.uint8(pixels))
            image = image.convert(mode or image.mode)
            if mode == "RGBA":
                image.putalpha(100)
            options = {"quality": 98, "subsampling": 0} if encoding == "jpeg" else {}
            image.save(output_path, **options)
    for name in ("Thumbs.db", "desktop.ini", ".DS_Store", f"._0{suffix}"):
        (output_directory / name).write_bytes(b"\0\5\26\7")
    return output_directory
