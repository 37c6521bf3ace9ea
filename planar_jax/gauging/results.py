"""The accumulated result of a plan on a batch of photos."""

import array
import collections
import dataclasses
from collections.abc import Sequence

from planar_jax.gauging.plans import InspectionResult, Plan
from planar_jax.gauging.tolerancing.profile import PROFILE_NAME


@dataclasses.dataclass
class BatchResult:
    """A summary of a batch, which grows by only eight bytes a measured value.

    Attributes:
        plan: The plan that was applied.
        values: By characteristic, in the order of the parts; NaN where there is no value.
        verdict_counts: By characteristic.
        part_verdict_counts: The verdicts of whole parts, other objects and photos with neither.
        photo_count: The number of photos.
        unknown_object_count: The number of objects that match no part.
        turned_over_count: The number of parts that lie turned over.
    """

    plan: Plan
    values: dict[str, array.array] = dataclasses.field(default_factory=dict)
    verdict_counts: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)
    part_verdict_counts: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    photo_count: int = 0
    unknown_object_count: int = 0
    turned_over_count: int = 0

    def add_photo(self, results: Sequence[InspectionResult]) -> None:
        self.photo_count += 1
        for result in results:
            self.part_verdict_counts[result.verdict] += 1
            self.unknown_object_count += result.readings[PROFILE_NAME].status == "unknown_object"
            self.turned_over_count += result.is_turned_over
            for name in self.plan.limits_by_name:
                values = self.values.setdefault(name, array.array("d"))
                verdict_counts = self.verdict_counts.setdefault(name, collections.Counter())
                if reading := result.readings.get(name):
                    values.append(reading.value)
                    verdict_counts[reading.verdict] += 1
