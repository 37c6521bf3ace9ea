"""What a method needs from a data source."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DataRequirements:
    """How a source must prepare its examples for a method.

    Attributes:
        crop_scale: None to resize whole images. Otherwise images are cropped around the object,
            at this many input pixels for each image pixel; 0 chooses that from the labels.
        mesh_render_count: The number of captures to render from a mesh; 0 if the method cannot
            train on a mesh.
        takes_scenes: Whether labels with several objects or classes are given as whole frames.
            Otherwise each object is cropped from its frame.
    """

    crop_scale: float | None = None
    mesh_render_count: int = 0
    takes_scenes: bool = False
