"""The TFDS builder that caches the splits of any data source. Importing it loads TensorFlow."""

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import shuffle as tfds_shuffle

from diss_jax.datasets.examples import DataSource, Example
from diss_jax.datasets.record_index import StoredExample, write_index
from metrology_core.training.batches import import_tensorflow

tf = import_tensorflow()

# TFDS would hold up to 1 GB of a split in memory while it writes; above this it uses the disk.
tfds_shuffle.MAX_MEM_BUFFER_SIZE = 64_000_000

# A TFRecord is a uint64 length and its CRC, the data, and the data's CRC.
_RECORD_HEADER_BYTES = 12
_RECORD_FOOTER_BYTES = 4


def _build_features(input_px: int, keypoint_count: int) -> tfds.features.FeaturesDict:
    """Returns the schema of a cached record. After changing it, raise `DissKeypoints.VERSION`."""

    def build_float64_feature(*shape: int) -> tfds.features.Tensor:
        # The default encoding, a list of floats, would truncate to 32 bits.
        return tfds.features.Tensor(shape=shape, dtype=np.float64, encoding="bytes")

    image_shape = (input_px, input_px, 3)
    return tfds.features.FeaturesDict(
        {
            "id": np.int64,
            "name": tfds.features.Text(),
            "stud": tfds.features.Text(),
            # Uncompressed, so that training can read the pixels at their offset in the file.
            "image": tfds.features.Tensor(shape=image_shape, dtype=np.uint16, encoding="bytes"),
            "size": tfds.features.Tensor(shape=(2,), dtype=np.int64),
            "points_px": build_float64_feature(keypoint_count, 2),
            "scale": build_float64_feature(2),
            "shift": build_float64_feature(2),
        }
    )


def _encode_record(index: int, example: Example) -> dict[str, Any]:
    return {
        "id": index,
        "name": example.name.encode(errors="replace"),
        "stud": example.capture_id.encode(errors="replace"),
        "image": example.image,
        "size": example.size,
        "points_px": example.points_px,
        "scale": example.scale,
        "shift": example.shift,
    }


def _decode_record(record: dict[str, Any]) -> Example:
    return Example(
        name=record["name"].decode(),
        capture_id=record["stud"].decode(),
        image=record["image"],
        size=record["size"],
        points_px=record["points_px"],
        scale=record["scale"],
        shift=record["shift"],
    )


class DissKeypoints(tfds.core.GeneratorBasedBuilder):
    """D_t (`labelled`), D_r (`aligned`), D_s (`unlabelled`) and D_v (`test`) of one source."""

    VERSION = tfds.core.Version("3.0.0")

    def __init__(self, source: DataSource, data_directory: Path) -> None:
        self._source = source
        super().__init__(data_dir=data_directory, file_format="tfrecord")

    def _info(self) -> tfds.core.DatasetInfo:
        metadata = self._source.metadata
        features = _build_features(metadata.crop_config.input_px, len(metadata.keypoints))
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        return {split: self._generate_examples(split) for split in self._source.generators}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, example in enumerate(self._source.generate_examples(split)):
            yield index, _encode_record(index, example)

    def prepare_splits(self) -> None:
        """Builds the splits unless they are cached. Nothing is downloaded."""
        download_config = tfds.download.DownloadConfig(try_download_gcs=False)
        tfds.disable_progress_bar()
        with contextlib.redirect_stdout(io.StringIO()):
            self.download_and_prepare(download_config=download_config)

    def scan_split(self, split: str) -> Iterator[StoredExample]:
        """Yields a split's examples in storage order, which differs from the source's."""

        @tf.autograph.experimental.do_not_convert
        def parse_record(content: Any) -> tuple[Any, Any]:
            return content, self.info.features.deserialize_example(content)

        for path in map(Path, self.info.splits[split].filepaths):
            records = tf.data.TFRecordDataset(str(path)).map(parse_record)
            record_offset = 0
            for content, record in records.as_numpy_iterator():
                example = _decode_record(record)
                pixel_offset = _RECORD_HEADER_BYTES + content.index(example.image.tobytes())
                yield StoredExample(example, record["id"], path, record_offset + pixel_offset)
                record_offset += _RECORD_HEADER_BYTES + len(content) + _RECORD_FOOTER_BYTES


def build_splits(source: DataSource, data_directory: Path, index_paths: Mapping[str, Path]) -> None:
    """Writes the record files of `source` and each split's index, or raises `OSError`."""
    try:
        builder = DissKeypoints(source, data_directory)
        builder.prepare_splits()
        for split, path in index_paths.items():
            write_index(path, builder.scan_split(split))
    except tf.errors.OpError as error:
        raise OSError(error.message) from error
