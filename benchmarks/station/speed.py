"""Times `inspect` after start-up, with its overlays and report.

    python -m benchmarks.station.speed STATIONS.toml PARTS --cameras a b

It uses only the documented API, so it also runs on an earlier release for comparison.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from diss_jax.inspection import batch, stations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stations_path", type=Path)
    parser.add_argument("parts_directory", type=Path)
    parser.add_argument("--cameras", nargs="+", default=["a", "b"])
    parser.add_argument("--count", type=int, default=7, help="of the first parts")
    args = parser.parse_args()
    stud_stations = stations.load(args.stations_path)
    parts = sorted(args.parts_directory.iterdir())[: args.count]

    def measure_seconds(parts: list[Path]) -> float:
        paths = [part / camera for part in parts for camera in args.cameras]
        with tempfile.TemporaryDirectory() as directory:
            start_s = time.perf_counter()
            batch.write_inspection(stud_stations, paths, Path(directory, "studs.csv"))
            return (time.perf_counter() - start_s) / len(parts)

    measure_seconds(parts[:1])  # compiles
    single_s = statistics.median(measure_seconds([part]) for part in parts)
    batch_s = statistics.median(measure_seconds(parts) for _ in range(3))
    print(f"One part: {1000 * single_s:.0f} ms. In a batch: {1000 * batch_s:.0f} ms a part.")


if __name__ == "__main__":
    main()
