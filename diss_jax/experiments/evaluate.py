"""Scores a trained model on a label file."""

from pathlib import Path

from diss_jax.evaluation.results import Evaluation, evaluate_labels
from diss_jax.inference.model import AnyModel
from diss_jax.inference.multi_object import MultiObjectModel
from diss_jax.labels import Origin, read_labels
from diss_jax.reports.evaluation import write_evaluation_report
from metrology_core.errors import InputError
from metrology_core.io.files import write_json
from metrology_core.io.outputs import stage_outputs


def evaluate(
    model: AnyModel,
    labels: Path,
    origin: Origin | None = None,
    out: Path | None = None,
    object_name: str | None = None,
) -> Evaluation:
    """Returns the model's results. Those on its training images are kept apart, in `training`.

    Args:
        model: The model.
        labels: A label file with the model's classes and keypoints, in any order.
        origin: The position of (0, 0) in the file, if it is not the format's default.
        out: An output directory for `evaluation.json` and `evaluation.html`, or None for neither.
        object_name: The only class to score. A single-object model needs one class.
    """
    label_set = read_labels(labels, origin, object_name, for_testing=True)
    if isinstance(model, MultiObjectModel):
        label_set = label_set.reorder_classes(model.classes)
    elif len(label_set.classes) > 1:
        reason = f"the label file has several kinds of object ({', '.join(label_set.classes)})"
        raise InputError(labels, reason, "Choose one with --object")
    label_set = label_set.reorder_keypoints(model.keypoints).drop_missing_background()
    label_set.check_distinct_images()
    scored_classes = (object_name,) if object_name in label_set.classes else label_set.classes
    evaluation = evaluate_labels(model, label_set.attach_stereo(model.stereo), scored_classes)
    if out is not None:
        report_path = out / "evaluation.html"
        with stage_outputs("evaluate", out / "evaluation.json", [report_path]) as staged_path:
            write_json(staged_path, evaluation.compute_metrics())
            write_evaluation_report(staged_path.with_name(report_path.name), evaluation)
    return evaluation
