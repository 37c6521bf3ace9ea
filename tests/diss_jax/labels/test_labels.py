"""DeepLabCut tables and COCO files, and the resolution of their image paths."""

import numpy as np
import pytest

from diss_jax.labels import read_labels
from metrology_core.errors import InputError
from tests.helpers import SHARED_DATA_DIRECTORY, build_coco_labels, save_image, save_json

MISSING_POINT = [np.nan, np.nan]
TABLE = """scorer,me,me,me,me
bodyparts,base,base,tip,tip
coords,x,y,x,y
data/day/a.png,1.5,2,3,4.25
data/day/b.png,,,7,8
data/day/c.png,,,,
"""
TABLE_WITH_SPLIT_PATHS = """scorer,,,me,me,me,me
individuals,,,one,one,one,one
bodyparts,,,base,base,tip,tip
coords,,,x,y,x,y
data,day,a.png,1.5,2,3,4.25
data,day,b.png,,,7,8
"""
TABLE_WITH_PATH_LAST = "\n".join(
    ",".join(line.split(",")[index] for index in (1, 2, 3, 4, 0)) for line in TABLE.split()
)


def write_label_table(directory, text=TABLE):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "labels.csv"
    path.write_text(text)
    return path


def stack_points(labels):
    return np.array([label.points_px for label in labels.instances])


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE_WITH_SPLIT_PATHS,
        TABLE.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        "My labels\n\n" + TABLE.replace("bodyparts", "BodyParts").replace("x,y", "X,Y"),
        TABLE.replace("base,base,tip,tip", "base,,tip,"),
        TABLE.replace("/", "\\"),
        TABLE_WITH_PATH_LAST,
    ],
)
def test_deeplabcut_table_loads_from_the_image_directory(tmp_path, text):
    image_path = save_image(tmp_path / "data/day/a.png", np.zeros((9, 9), np.uint8))
    labels = read_labels(write_label_table(tmp_path / "data/day", text))
    assert labels.keypoints == ("base", "tip")
    np.testing.assert_equal(stack_points(labels), [[[1.5, 2], [3, 4.25]], [MISSING_POINT, [7, 8]]])
    assert labels.find_image_path(labels.instances[0]) == image_path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5,2", "1.5,", "line 4: base has only one of x and y"),
        ("1.5,2", "1,5,2", "line 4: the row has more values than the header"),
        ("4.25", "four", "line 4: tip y is 'four'"),
        ("tip,tip", "base,base", "'base' has several x columns"),
        ("b.png", "a.png", "a.png is labelled 2 times"),
        ("coords,x,y,x,y\n", "", "no coords row"),
        ("data/day/a.png", "", "line 4: the row has points but no image"),
    ],
)
def test_invalid_table_is_rejected_with_reason(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_label_table(tmp_path, TABLE.replace(old, new)))


def test_coco_uses_corner_origin_and_keeps_occluded_points(tmp_path):
    entries = [("a.png", 9, 9, [1, 2, 1, 3, 4, 2]), ("b.png", 9, 9, [0, 0, 0, 5, 6, 2])]
    path = save_json(tmp_path / "labels.json", build_coco_labels(entries))
    expected = [[[0.5, 1.5], [2.5, 3.5]], [MISSING_POINT, [4.5, 5.5]]]
    np.testing.assert_equal(stack_points(read_labels(path)), expected)
    reordered = read_labels(path, "centre").reorder_keypoints(["tip", "base"])
    np.testing.assert_equal(stack_points(reordered)[0], [[3, 4], [1, 2]])
    with pytest.raises(InputError, match="has keypoints base, tip, not base, top"):
        read_labels(path).reorder_keypoints(["base", "top"])


@pytest.mark.parametrize(
    ("image_name", "relative_path"),
    [
        ("a.png", "images/default/a.png"),
        ("a.png", "images/a.png"),
        ("C:\\work\\day\\a.png", "annotations/day/a.png"),
    ],
)
def test_coco_images_resolve_in_export_layouts(tmp_path, image_name, relative_path):
    image_path = save_image(tmp_path / relative_path, np.zeros((9, 9), np.uint8))
    (tmp_path / "annotations").mkdir(exist_ok=True)
    content = build_coco_labels([(image_name, 9, 9, [1, 2, 2, 3, 4, 2])])
    labels = read_labels(save_json(tmp_path / "annotations/person_keypoints_default.json", content))
    assert labels.find_image_path(labels.instances[0]) == image_path


def test_out_of_bounds_point_and_missing_image_are_named(tmp_path):
    save_image(tmp_path / "data/day/a.png", np.zeros((3, 9), np.uint8))
    labels = read_labels(write_label_table(tmp_path))
    with pytest.raises(InputError, match=r"tip at \(3, 4.25\) lies outside data/day/a.png"):
        labels.read_image(labels.instances[0])
    with pytest.raises(InputError, match=r"data/day/b\.png is not in"):
        labels.read_image(labels.instances[1])


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("relative_path", "instance_count", "missing_count", "first_point"),
    [
        ("dlc-openfield/labeled-data/m4s1/CollectedData_Pranav.csv", 116, 0, (21.521, 265.428)),
        ("lp-mirror-mouse/CollectedData.csv", 90, 134, (77.25, 36.25)),
    ],
)
def test_real_tables_load_completely(relative_path, instance_count, missing_count, first_point):
    labels = read_labels(SHARED_DATA_DIRECTORY / "keypoints" / relative_path)
    assert len([labels.read_image(label) for label in labels.instances]) == instance_count
    assert np.isnan(stack_points(labels)[..., 0]).sum() == missing_count
    assert tuple(stack_points(labels)[0, 0]) == first_point
