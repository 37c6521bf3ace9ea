"""Several classes and background images, and the peculiarities of each tool's export."""

import base64
import json

import numpy as np
import pytest

from diss_jax.labels import LabelledImage, coco, read_labels
from metrology_core.errors import InputError
from tests.helpers import run_command, save_image, save_json

# By image: (class, x, y), with (0, 0) at the first pixel's corner. Images are 100 x 100.
OBJECTS = {
    "a": [("bolt", 20, 30), ("nut", 60, 30), ("bolt", 80, 70)],
    "b": [("nut", 50, 50)],
    "c": [],
}
CLASSES = ("bolt", "nut")


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("diss_jax.labels.labelme.get_cache_directory", lambda: cache_directory)


def save_marked_image(path, x=50):
    image = np.zeros((100, 100), np.uint8)
    image[45:55, x - 5 : x + 5] = 255
    return save_image(path, image)


def save_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def build_result(result_id, result_type, **value):
    size = {"original_width": 100, "original_height": 100}
    return {"id": result_id, "type": result_type, "from_name": "tag", "value": value, **size}


def build_task(url, results):
    return {"data": {"image": url}, "annotations": [{"result": results}]}


def write_coco(directory):
    images = [
        LabelledImage.from_points(
            f"{stem}.png",
            (100, 100),
            np.reshape([point for _, *point in objects], (-1, 1, 2)) - 0.5,
            np.array([CLASSES.index(name) for name, *_ in objects], int),
        )
        for stem, objects in OBJECTS.items()
    ]
    coco.write_coco_images(directory / "labels.json", CLASSES, ["p"], images)
    return directory / "labels.json"


def write_cvat(directory):
    skeleton = '<skeleton label="{}"><points label="p" points="{},{}"/></skeleton>'
    images = "".join(
        f'<image name="{stem}.png">{"".join(skeleton.format(*item) for item in objects)}</image>'
        for stem, objects in OBJECTS.items()
    )
    return save_text(directory / "labels.xml", f"<annotations>{images}</annotations>")


def write_labelme(directory):
    for stem, objects in OBJECTS.items():
        shapes = [
            {"label": label, "shape_type": shape_type, "points": points}
            for name, x, y in objects
            for label, shape_type, points in (
                (name, "rectangle", [[x - 9, y - 9], [x + 9, y + 9]]),
                ("p", "point", [[x, y]]),
            )
        ]
        save_json(directory / f"images/{stem}.json", {"shapes": shapes, "imagePath": f"{stem}.png"})
    return directory / "images"


def write_label_studio(directory):
    def build_results(index, name, x, y):
        box = {"x": x - 9, "y": y - 9, "width": 18, "height": 18, "rectanglelabels": [name]}
        point = build_result(f"p{index}", "keypointlabels", x=x, y=y, keypointlabels=["p"])
        return [build_result(f"b{index}", "rectanglelabels", **box), point]

    tasks = [
        build_task(
            f"{stem}.png", [r for i, item in enumerate(objects) for r in build_results(i, *item)]
        )
        for stem, objects in OBJECTS.items()
    ]
    return save_json(directory / "labels.json", tasks)


def write_yolo(directory):
    for stem, objects in OBJECTS.items():
        lines = (f"{CLASSES.index(name)} .5 .5 1 1 {x / 100} {y / 100} 2" for name, x, y in objects)
        save_text(directory / f"labels/{stem}.txt", "\n".join(lines))
    # CVAT's export lists the images below a directory `data`, which it lacks.
    save_text(directory / "train.txt", "".join(f"data/images/{stem}.png\n" for stem in OBJECTS))
    return save_text(
        directory / "data.yaml", "train: train.txt\nkpt_shape: [1, 3]\nnames: [bolt, nut]"
    )


def write_table(directory):
    rows = "".join(
        f"{stem}.png,{index},{name},p,{x - 0.5},{y - 0.5}\n"
        for stem, objects in OBJECTS.items()
        for index, (name, x, y) in enumerate(objects)
    )
    text = f"image,instance,class,keypoint,x,y,status\n{rows}c.png,,,,,,no_object"
    return save_text(directory / "labels.csv", text)


@pytest.mark.parametrize(
    "write_labels",
    [write_coco, write_cvat, write_labelme, write_label_studio, write_yolo, write_table],
)
def test_all_classes_and_background_are_read(tmp_path, write_labels, capsys):
    for stem in OBJECTS:
        save_marked_image(tmp_path / f"images/{stem}.png")
    path = write_labels(tmp_path)
    labels = read_labels(path)
    assert labels.classes == CLASSES
    actual = {
        labels.find_image_path(image).stem: sorted(
            (CLASSES[index], *(points_px[0] + 0.5).round(3))
            for index, points_px in zip(image.class_indices, image.points_px, strict=True)
        )
        for image in labels.images
    }
    assert actual == {stem: sorted(objects) for stem, objects in OBJECTS.items()}
    assert run_command("labels", f"--labels={path}", f"--out={tmp_path}/page.html") == 0
    assert capsys.readouterr().out.count("2 of 2") == 2


@pytest.mark.parametrize("has_image_data", [True, False])
def test_renumbered_labelme_pairs_keep_their_images_or_are_rejected(tmp_path, has_image_data):
    for index in range(4):
        image_path = save_marked_image(tmp_path / f"{index}.png", 20 + 20 * index)
        shapes = [{"label": "p", "shape_type": "point", "points": [[20 + 20 * index, 50]]}]
        image_data = base64.b64encode(image_path.read_bytes()).decode() if has_image_data else None
        content = {"shapes": shapes, "imagePath": f"{index + 1}.png", "imageData": image_data}
        save_json(tmp_path / f"{index}.json", content)
    if not has_image_data:
        with pytest.raises(InputError, match=r"belong to 0\.png or, by imagePath, to 1\.png"):
            read_labels(tmp_path)
        return
    (tmp_path / "2.png").unlink()  # only imageData is left of it
    pairs = list(read_labels(tmp_path).iterate_with_images())
    assert [image[50, int(label.points_px[0, 0]), 0] for label, image in pairs] == [255] * 4


def test_yolo_confidence_and_renumbered_images(tmp_path):
    image_path = save_marked_image(tmp_path / "images/1.png")
    save_text(tmp_path / "labels/1.txt", "0 .5 .5 .2 .5 .5 .6 .98 0 0 .03 .4 .4 .1")
    path = save_text(tmp_path / "data.yaml", "train: images\nkpt_shape: [3, 3]")
    expected = [[49.5, 59.5], [np.nan] * 2, [np.nan] * 2]
    np.testing.assert_equal(read_labels(path).instances[0].points_px, expected)
    image_path.rename(image_path.with_stem("0"))
    with pytest.raises(InputError, match="1 label files have no image"):
        read_labels(path)


@pytest.mark.parametrize("export", ["video", "images"])
def test_only_keyed_points_of_a_cvat_track_are_read(tmp_path, export):
    xs = {0: 10, 1: 15.5, 2: 21, 3: 24, 4: 27, 5: 27}
    keyframes = (0, 2, 4)
    if export == "video":
        skeletons = "".join(
            f'<skeleton frame="{frame}" keyframe="{int(frame == 0)}">'
            f'<points label="p" keyframe="{int(frame in keyframes)}" points="{x},9"/></skeleton>'
            for frame, x in xs.items()
        )
        text = f'<track label="stud">{skeletons}</track>'
    else:
        text = "<meta><task><mode>interpolation</mode></task></meta>" + "".join(
            f'<image id="{frame}" name="frame_{frame:06}">'
            f'<points label="p" points="{x},9"/></image>'
            for frame, x in xs.items()
        )
    labels = read_labels(save_text(tmp_path / "a.xml", f"<annotations>{text}</annotations>"))
    assert [image.points_px[0, 0, 0] + 0.5 for image in labels.images] == [xs[i] for i in keyframes]


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/day 1/a.png",
        "https://storage.example.com/bucket/day%201/a.png?X-Amz-Signature=0",
        "/tasks/7/resolve/?fileuri=" + base64.urlsafe_b64encode(b"gs://b/day 1/a.png").decode(),
    ],
)
def test_label_studio_cloud_urls_separate_tags_and_rotated_boxes(tmp_path, url):
    image_path = save_marked_image(tmp_path / "day 1/a.png")
    results = []
    for x in (30, 70):  # rotated about (x, 20), each box covers x - 20 to x, and 20 to 70
        box = {"x": x, "y": 20, "width": 50, "height": 20, "rotation": 90}
        results.append(build_result(f"b{x}", "rectanglelabels", rectanglelabels=["stud"], **box))
        for name, y in (("tip", 25), ("base", 65)):
            results.append(build_result(f"{name}{x}", "keypoint", x=x - 10, y=y))
            results.append(build_result(f"{name}{x}", "labels", x=x - 10, y=y, labels=[name]))
    labels = read_labels(save_json(tmp_path / "export.json", [build_task(url, results)]))
    (image,) = labels.images
    assert labels.keypoints == ("tip", "base")
    np.testing.assert_allclose(image.points_px + 0.5, [[[x, 25], [x, 65]] for x in (20, 60)])
    assert labels.find_image_path(image) == image_path


def test_coco_track_keeps_only_its_keyframes(tmp_path):
    content = json.loads(write_coco(tmp_path).read_text())
    attributes = {"track_id": 0, "keyframe": False}
    content["annotations"] = [
        {"image_id": index, "category_id": 1, "keypoints": [x, 9, 2], "attributes": attributes}
        for index, x in enumerate((10, 20, 30), 1)
    ]
    labels = read_labels(save_json(tmp_path / "track.json", content))
    assert [image.image_name for image in labels.images] == ["a.png", "c.png"]
