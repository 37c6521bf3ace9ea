"""Table 1: DISS and its three baselines, which differ only in the pretext task."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Variant:
    """The splits that the jigsaw pretext trains on, and whether a discriminator opposes it."""

    pretext_splits: tuple[str, ...]
    adversarial: bool = False


# `labelled` is the paper's D_t, `aligned` its D_r, and `unlabelled` its D_s.
VARIANTS = {
    "diss": Variant(("labelled", "aligned", "unlabelled"), adversarial=True),
    "sl": Variant(()),
    "rss": Variant(("unlabelled",)),
    "nrss": Variant(("labelled", "aligned", "unlabelled")),
}
