"""The same two instances in every label format."""

import json
import shutil
import unicodedata

import numpy as np
import PIL.Image
import pytest

from diss_jax.datasets.files import read_labelled_frames
from diss_jax.labels import coco, read_labels
from metrology_core.errors import InputError
from tests.fuzzing import fuzz_reader
from tests.helpers import SHARED_DATA_DIRECTORY, run_command, save_image

REAL_FILES_DIRECTORY = SHARED_DATA_DIRECTORY / "keypoints/label-formats"
WIDTH = 200
HEIGHT = 100
KEYPOINTS = ("base", "tip")
# [instance, keypoint, 2], with (0, 0) at the first pixel's corner.
POINTS_PX = np.array([[[40, 70], [44, 30.5]], [[150, 75], [146, 36]]])
BOXES = [(20, 10, 60, 90), (130, 10, 170, 90)]
POINT_ROWS = [
    (index, name, x, y)
    for index, points in enumerate(POINTS_PX.tolist())
    for name, (x, y) in zip(KEYPOINTS, points, strict=True)
]


def format_cvat_file(shapes):
    image = f'<image id="0" name="a.png" width="200" height="100">{shapes}</image>'
    return f"<annotations>{image}</annotations>"


def format_cvat_point(name, x, y, attributes=""):
    return f'<points label="{name}" occluded="1" points="{x},{y}" {attributes}/>'


def format_cvat_skeleton(instance_index):
    points = "".join(
        format_cvat_point(*point) for index, *point in POINT_ROWS if index == instance_index
    )
    return f'<skeleton label="stud">{points}</skeleton>'


def format_cvat_project(*names_and_attributes):
    point = format_cvat_point("p", 5, 5)
    images = (
        f'<image name="{name}" {attributes} width="200" height="100">{point}</image>'
        for name, attributes in names_and_attributes
    )
    return f"<annotations>{''.join(images)}</annotations>"


def format_labelme_file(has_groups, boxes=()):
    shapes = [
        {
            "label": name,
            "points": [[x, y]],
            "shape_type": "point",
            "group_id": index if has_groups else None,
        }
        for index, name, x, y in POINT_ROWS
    ]
    shapes += [
        {"label": "stud", "points": [box[2:], box[:2]], "shape_type": "rectangle"} for box in boxes
    ]
    return json.dumps(
        {"shapes": shapes, "imagePath": "..\\images\\a.png", "imageWidth": 200, "imageHeight": 100}
    )


def format_ungrouped_labelme_file(*points):
    """Returns a LabelMe file with one base, one tip and both of `BOXES`."""
    shapes = [
        {"label": name, "points": [point], "shape_type": "point"}
        for name, point in zip(KEYPOINTS, points, strict=True)
    ]
    content = json.loads(format_labelme_file(has_groups=False, boxes=BOXES))
    return json.dumps(content | {"shapes": shapes + content["shapes"][len(POINT_ROWS) :]})


def format_label_studio_file(url):
    image_size = {"original_width": WIDTH, "original_height": HEIGHT}
    results = [
        {
            "type": "keypointlabels",
            "parentID": f"box{index}",
            "value": {"x": x / 2, "y": y, "keypointlabels": [name]},
            **image_size,
        }
        for index, name, x, y in POINT_ROWS
    ]
    annotations = [
        {"result": results[:1], "updated_at": "2025"},
        {"result": results, "updated_at": "2026"},
    ]
    return json.dumps([{"data": {"image": url}, "annotations": annotations}])


def format_coco_file_with_empty_box():
    first_points = {"keypoints": np.c_[POINTS_PX[0], (2, 2)].ravel().tolist()}
    annotations = [
        {"image_id": 1, "category_id": 1, "bbox": [x, y, 40, 80], **fields}
        for (x, y, *_), fields in zip(BOXES, (first_points, {}), strict=True)
    ]
    categories = [{"id": 1, "name": "stud", "keypoints": KEYPOINTS}]
    images = [{"id": 1, "file_name": "a.png"}]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def format_decimal_comma_table():
    rows = "".join(
        f"D:\\old\\images\\a.png;{index};{name};{x - 0.5};{y - 0.5}\n"
        for index, name, x, y in POINT_ROWS
    )
    return "Image;Object;Keypoint;X;Y\n" + rows.replace(".5", ",5").replace(".0", "")


CVAT_BOXES = [
    '<box label="stud" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in BOXES
]
CVAT_TRACK = '<track label="p"><points frame="3" keyframe="1" points="4,5"/></track>'
CVAT_METADATA = "<meta><original_size><width>200</width><height>100</height></original_size></meta>"
# Each of these files holds `POINTS_PX`.
EQUIVALENT_FILES = {
    "skeleton.xml": format_cvat_file(format_cvat_skeleton(0) + format_cvat_skeleton(1)),
    "groups.xml": format_cvat_file(
        "".join(
            format_cvat_point(*point, f'group_id="{index + 1}"') for index, *point in POINT_ROWS
        )
    ),
    "unnamed.xml": format_cvat_file(
        "".join(
            '<points label="stud" points="{},{};{},{}"/>'.format(*points.ravel())
            for points in POINTS_PX
        )
    ),
    "groups.json": format_labelme_file(has_groups=True),
    "boxes.json": format_labelme_file(has_groups=False, boxes=BOXES),
    "upload.json": format_label_studio_file("/data/upload/3/0a1b2c3d-a.png"),
    "local.json": format_label_studio_file("/data/local-files/?d=old%20place/images/a.png"),
    "plain.csv": format_decimal_comma_table(),
    "animals.csv": (
        "scorer,me\n"
        "individuals,a,a,a,a,b,b,b,b\n"
        "bodyparts,base,base,tip,tip,base,base,tip,tip\n"
        "coords,x,y,x,y,x,y,x,y\n"
        f"images/a.png,{','.join(map(str, POINTS_PX.ravel() - 0.5))}"
    ),
    "../data.yaml": "path: C:\\old\\set\ntrain: images\nkpt_shape: [2, 3]\nnames: [stud]\n",
}
SAMPLE_FILES = EQUIVALENT_FILES | {
    "coco.json": format_coco_file_with_empty_box(),
    "boxes.xml": format_cvat_file(format_cvat_skeleton(0) + "".join(CVAT_BOXES)),
    "video.xml": f"<annotations>{CVAT_METADATA}{CVAT_TRACK}</annotations>",
    "../named.yaml": EQUIVALENT_FILES["../data.yaml"] + "kpt_names:\n  0: [base, no]\n",
}


@pytest.fixture
def directory(tmp_path):
    """`labels/`, with YOLO's label file, beside `images/a.png`, which is white at each point."""
    image = np.zeros((HEIGHT, WIDTH), np.uint8)
    image[*np.floor(POINTS_PX).astype(int).T[::-1]] = 255
    save_image(tmp_path / "images/a.png", image)
    (tmp_path / "labels").mkdir()
    rows = (
        [0, 0.5, 0.5, 0.1, 0.1, *np.c_[points / (WIDTH, HEIGHT), (1, 2)].ravel()]
        for points in POINTS_PX
    )
    (tmp_path / "labels/a.txt").write_text("\r\n".join(" ".join(map(str, row)) for row in rows))
    return tmp_path / "labels"


def load_labels(directory, name, text=None, **options):
    """Writes `text`, or else the sample file `name`, and returns its labels."""
    (directory / name).write_text(text or SAMPLE_FILES[name])
    return read_labels((directory / name).resolve(), **options)


def stack_points(labels):
    return np.array([label.points_px for label in labels.instances])


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_each_instance_is_cropped_without_the_other(directory, name):
    labels = load_labels(directory, name)
    np.testing.assert_allclose(stack_points(labels), POINTS_PX - 0.5)
    is_numbered = name in ("unnamed.xml", "../data.yaml")
    assert labels.keypoints == (("1", "2") if is_numbered else KEYPOINTS)
    for frame in read_labelled_frames(labels, "photos"):
        x, y = np.floor(frame.points_px + 0.501).astype(int).T
        assert (frame.image[y, x] == 255).all()
        assert np.count_nonzero(frame.image) == 6


def test_labelme_directory_loads_as_one_label_set(directory):
    (directory / "a.json").write_text(format_labelme_file(has_groups=True))
    (directory / "other.json").write_text("[]")
    assert len(read_labels(directory.parent).instances) == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", format_labelme_file(has_groups=False), "grouping of base is ambiguous"),
        ("a.csv", "image,keypoint,x,y\na,p,1,2\na,q,1,2\na,p,50,2", "grouping of p is ambiguous"),
        ("a.csv", "image,keypoint,x,y\na,Tip,1,2\nb,tip,1,2", "differ only in letter case"),
        ("a.csv", "image,keypoint,x,y\na,tip.,1,2\nb,tip,1,2", "differ only in"),
        (
            "a.xml",
            SAMPLE_FILES["unnamed.xml"].replace(";146.0,36.0", ";1,2;3,4"),
            "numbers of unnamed points",
        ),
        ("a.xml", SAMPLE_FILES["skeleton.xml"][:-9], "damaged"),
        ("a.xml", format_cvat_file(format_cvat_point("p", 5, 5) * 2), "labelled twice"),
        ("a.json", '[{"image": "a.png", "kp": []}]', "JSON-MIN"),
        (
            "../a.yaml",
            SAMPLE_FILES["../data.yaml"].replace("[2, 3]", "[3, 3]"),
            "a.txt, line 1.*kpt_shape",
        ),
        ("a.yaml", "Task: mice", "no kpt_shape"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected_with_reason(directory, name, text, message):
    with pytest.raises(InputError, match=message):
        load_labels(directory, name, text)


def test_object_name_selects_class_and_outside_point_is_missing(directory):
    text = SAMPLE_FILES["skeleton.xml"].replace("stud", "nut", 1)
    text = text.replace('36.0" ', '36.0" outside="1"')
    labels = load_labels(directory, "a.xml", text, object_name="stud")
    np.testing.assert_equal(stack_points(labels), [[[149.5, 74.5], [np.nan, np.nan]]])


def test_missing_image_does_not_resolve_to_another_with_the_same_name(directory):
    text = "image,keypoint,x,y\nC:/day1/a.png,p,1,2\nC:/day2/a.png,p,5,6"
    with pytest.raises(InputError, match="resolve to the same file"):
        load_labels(directory, "a.csv", text).check_distinct_images()
    with pytest.raises(InputError, match="is not in"):
        load_labels(directory, "a.csv", text.replace("C:/", "")).check_distinct_images()


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_labels_refer_to_the_exif_rotated_image(directory, suffix, capsys):
    (directory.parent / "images/a.png").unlink()
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("L", (HEIGHT, WIDTH)).save(directory.parent / f"images/a{suffix}", exif=exif)
    labels = load_labels(directory, "../data.yaml")
    np.testing.assert_allclose(stack_points(labels), POINTS_PX - 0.5)
    output_flag = f"--out={directory}/page.html"
    assert run_command("labels", f"--labels={directory.parent}/data.yaml", output_flag) == 0
    assert "<img" in (directory / "page.html").read_text()

    text = format_cvat_file(format_cvat_point("p", 5, 5))
    unrotated_text = text.replace('"200" height="100"', '"100" height="200"')
    (directory / "a.xml").write_text(unrotated_text.replace(".png", suffix))
    assert run_command("labels", f"--labels={directory}/a.xml", output_flag) == 2
    assert "without its EXIF rotation" in capsys.readouterr().err


def test_coco_round_trip_preserves_points_and_class(directory):
    expected = np.where([[[0], [0]], [[1], [0]]], np.nan, POINTS_PX)
    instances = [("a.png", (WIDTH, HEIGHT), points) for points in expected]
    coco.write_coco(directory / "out.json", "stud", KEYPOINTS, instances)
    labels = read_labels(directory / "out.json")
    np.testing.assert_equal(stack_points(labels), expected)
    assert labels.object_name == "stud"


@pytest.mark.slow
@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("relative_path", "object_name", "shape", "first_point", "has_images"),
    [
        ("cvat-xml-estop/annotations.xml", None, (19, 5), (71.30, 69.54), True),
        ("cvat-xml-skeleton-video/annotations.xml", None, (184, 9), (711.95, 325.60), False),
        ("cvat-coco-door/person_keypoints_default.json", None, (642, 4), (1128.8, 420.03), False),
        ("cvat-coco-door/test_pos.yaml", None, (4, 4), (1128.8, 420.03), True),
        ("coco-annotator-plier/Plier keypoint.json", None, (290, 5), (445, 989), False),
        ("yolo-pose-keytool/annotations.xml", None, (33, 5), (346.06, 1519.62), False),
        ("labelme-dog-cat", "dog", (1, 3), (341.94, 166.48), True),
        ("labelme-dog-cat/json/img_dog_cat.json", "cat", (1, 4), (444.40, 159.12), True),
        ("label-studio/data_keypoints.json", None, (1, 3), (139.20, 68.37), False),
    ],
)
def test_real_files_load_expected_points(
    relative_path, object_name, shape, first_point, has_images
):
    labels = read_labels(REAL_FILES_DIRECTORY / relative_path, "centre", object_name)
    points_px = stack_points(labels)
    assert points_px.shape[:2] == shape
    assert points_px[0, 0] == pytest.approx(first_point, abs=0.01)
    assert not has_images or len(list(labels.iterate_with_images())) == shape[0]


@pytest.mark.shared_data
def test_unusable_real_files_are_rejected_with_reason():
    with pytest.raises(InputError, match="none of the 0 annotations has keypoints"):
        read_labels(REAL_FILES_DIRECTORY / "cvat-coco-empty/person_keypoints_train.json")
    with pytest.raises(InputError, match=r"several kinds of object \(dog, cat\)"):
        list(read_labels(REAL_FILES_DIRECTORY / "labelme-dog-cat").iterate_with_images())
    labels = read_labels(REAL_FILES_DIRECTORY / "yolo-pose-keytool/annotations.xml", "centre")
    with pytest.raises(InputError, match=r"2496 x 2496 for .*, which is 256 x 256"):
        list(labels.iterate_with_images())


@pytest.mark.shared_data
@pytest.mark.parametrize(("for_testing", "instance_count"), [(False, 15), (True, 18)])
def test_real_yolo_split_matches_its_cvat_source(for_testing, instance_count):
    dataset_directory = REAL_FILES_DIRECTORY / "yolo-pose-keytool"
    cvat_labels = read_labels(dataset_directory / "annotations.xml", "centre")
    expected = {label.image_name: label.points_px * 256 / 2496 for label in cvat_labels.instances}
    yolo_labels = read_labels(dataset_directory / "config.yaml", "centre", None, for_testing)
    assert len(yolo_labels.instances) == instance_count
    for label in yolo_labels.instances:
        file_name = label.image_name.rpartition("/")[2]
        assert np.abs(label.points_px - expected[file_name]).max() < 0.2


def test_point_outside_all_boxes_is_assigned_only_to_the_nearest(directory):
    with pytest.raises(InputError, match="grouping of tip is ambiguous"):
        load_labels(directory, "a.json", format_ungrouped_labelme_file((40, 70), (146, 6)))
    text = format_ungrouped_labelme_file((40, 70), (44, 6))
    labels = load_labels(directory, "a.json", text, object_name="stud")
    np.testing.assert_equal(stack_points(labels), [[[39.5, 69.5], [43.5, 5.5]]])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", format_ungrouped_labelme_file(*POINTS_PX[0].tolist())),
        ("a.json", SAMPLE_FILES["coco.json"]),
        ("a.xml", SAMPLE_FILES["boxes.xml"]),
    ],
)
def test_box_without_points_is_logged_and_excluded_from_the_crop(directory, name, text, capsys):
    (label,) = load_labels(directory, name, text).instances
    assert 60 < label.region.origin[0] + label.region.width <= 97
    assert run_command("labels", f"--labels={directory / name}") == 0
    assert "left out 1 entries with no point" in capsys.readouterr().err


def test_enclosing_box_is_not_a_separate_instance(directory):
    text = format_cvat_file(format_cvat_skeleton(0) + CVAT_BOXES[0])
    assert load_labels(directory, "a.xml", text).instances[0].region is None


def test_cvat_subsets_and_suffixless_frames_resolve_to_their_images(directory):
    image_names = {
        directory / "images/Train/0.png": "0.png",
        directory / "images/Test/0.png": "0.png",
        directory / "images/Test/frame_0.PNG": "frame_0",
    }
    for path in image_names:
        save_image(path, np.zeros((HEIGHT, WIDTH), np.uint8))
    entries = ((name, f'subset="{path.parent.name}"') for path, name in image_names.items())
    labels = load_labels(directory, "a.xml", format_cvat_project(*entries))
    assert list(map(labels.find_image_path, labels.instances)) == list(image_names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SAMPLE_FILES["unnamed.xml"].replace(";146.0,36.0", ""), "numbers of unnamed points"),
        (
            format_cvat_project(("a.png", 'task_id="1"'), ("a.png", 'task_id="2"')),
            "images are named a.png",
        ),
        ('<annotations><track task_id="1"/><track task_id="2"/></annotations>', "several tasks"),
    ],
)
def test_ambiguous_cvat_shapes_are_rejected(directory, text, message):
    with pytest.raises(InputError, match=message):
        load_labels(directory, "a.xml", text)


def test_unknown_column_is_rejected_only_if_it_may_group_points(directory):
    with pytest.raises(InputError, match=r"column 'Stud' may distinguish.*name it object"):
        load_labels(directory, "a.csv", "image,Stud,keypoint,x,y\na,A,base,1,2\na,B,tip,90,80")
    text = (
        "id,image,keypoint,x,y,shift,score\n"
        "0,a,base,0,9,M,0.0\n"
        "1,a,tip,1,9,M,0.0\n"
        "2,b,base,2,9,N,0.0\n"
        "3,b,tip,3,9,N,0.1\n"
    )
    assert stack_points(load_labels(directory, "a.csv", text)).shape == (2, 2, 2)


def test_hidden_table_point_is_missing_only_at_the_origin(directory):
    text = "image,keypoint,x,y,visible\na,base,4,5,0\na,tip,0,0,0\nb,tip,0,0,1"
    expected = [[[4, 5], [np.nan] * 2], [[np.nan] * 2, [0, 0]]]
    np.testing.assert_equal(stack_points(load_labels(directory, "a.csv", text)), expected)


def test_capture_directory_resolves_to_its_first_photo(directory):
    for name in ("10", "2", "3", "0-mask"):
        save_image(directory / f"00/{name}.png", np.zeros((HEIGHT, WIDTH), np.uint8))
    text = "image,keypoint,x,y,sigma_px,status\n00,base,4,5,0.1,ok\n00,tip,,,,absent"
    labels = load_labels(directory, "a.csv", text)
    assert labels.find_image_path(labels.instances[0]) == directory / "00/2.png"
    assert run_command("labels", f"--labels={directory}/a.csv", f"--out={directory}/a.html") == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SAMPLE_FILES, "a.txt"])
def test_mutated_file_is_read_or_rejected(directory, name):
    (directory / "../data.yaml").write_text(SAMPLE_FILES["../data.yaml"])
    shutil.copy(directory.parent / "images/a.png", directory / "frame_000003.png")
    if name in SAMPLE_FILES:
        (directory / name).write_text(SAMPLE_FILES[name])

    def read_frames(path):
        labels = read_labels(path if name in SAMPLE_FILES else directory / "../data.yaml")
        assert not np.isinf(stack_points(labels)).any()
        labels.check_distinct_images()
        list(read_labelled_frames(labels, "photos"))

    fuzz_reader(directory / name, read_frames)


@pytest.mark.parametrize("name", SAMPLE_FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_macos_file_names_give_the_same_labels(directory, name, encoding):
    expected = stack_points(load_labels(directory, name))
    unicode_stem = "스터드é"
    for path in (directory.parent / "images/a.png", directory / "a.txt"):
        path.rename(path.with_stem(unicodedata.normalize("NFD", unicode_stem)))
    text = "\n" + SAMPLE_FILES[name].replace("a.png", f"{unicode_stem}.png")
    (directory / name).write_text(text, encoding, newline="\r\n")
    labels = read_labels(directory / name)
    np.testing.assert_equal(stack_points(labels), expected)
    assert name == "video.xml" or labels.read_image(labels.instances[0]).any()


@pytest.mark.parametrize(
    "template", ["path: {}\ntrain: images", "train: {}/images", "train: /content/set/images"]
)
def test_yolo_images_resolve_from_local_or_foreign_absolute_paths(directory, template):
    yaml_directory = directory if "{}" in template else directory.parent
    text = f"{template.format(directory.parent)}\nkpt_shape: [2, 3]"
    labels = load_labels(yaml_directory, "d.yaml", text)
    assert labels.find_image_path(labels.instances[0]) == directory.parent / "images/a.png"


def test_yolo_labels_do_not_depend_on_the_dataset_path(directory, tmp_path_factory):
    original = load_labels(directory, "../data.yaml")
    copy_directory = shutil.copytree(directory.parent, tmp_path_factory.mktemp("other") / "set")
    copy = read_labels(copy_directory / "data.yaml")
    expected = [(label.image_name, label.region) for label in original.instances]
    assert [(label.image_name, label.region) for label in copy.instances] == expected


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("confidence", "0,0,0.03"),
        ("likelihood", "30,40,0.03"),
        ("visibility", "30,40,0.03"),
        ("visibility", "0,0,0.7"),
        ("remark", "0,0,"),
    ],
)
def test_table_placeholder_or_unconfident_point_is_counted_and_missing(
    directory, caplog, column, cells
):
    text = f"image,keypoint,x,y,{column}\na,base,4,5,0.98\na,tip,{cells}"
    points_px = stack_points(load_labels(directory, "a.csv", text))
    np.testing.assert_equal(points_px, [[[4, 5], [np.nan] * 2]])
    assert "left out 1 points" in caplog.text


def test_cvat_tracks_beside_images_are_rejected(directory):
    text = '<annotations><image name="a.png"/><track label="stud"/></annotations>'
    with pytest.raises(InputError, match="both <image> and <track>"):
        load_labels(directory, "a.xml", text)
