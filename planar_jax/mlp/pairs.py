"""The network's examples (section 2.3), and their division into folds (section 3.1)."""

import dataclasses
from typing import Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Pairs of points, each observed in every view: 2 views in section 3.1.1, 10 in 3.1.2."""

    pixels: np.ndarray  # [pair, view, 2, 2]: the first point's (x, y), then the second's
    distances_mm: np.ndarray  # [pair]
    positions: np.ndarray  # [pair]: the index of the board position
    corners: np.ndarray  # [pair, 2]: the indices of the two board corners

    @classmethod
    def from_positions(cls, pixels: np.ndarray, distances_mm: np.ndarray) -> Self:
        """Returns all M (M - 1) / 2 corner pairs at each of N positions (section 2.3).

        Args:
            pixels: [position, view, corner, 2] detected corners. Figure 5 has M = 12.
            distances_mm: [corner, corner] labels.
        """
        corners = np.column_stack(np.triu_indices(len(distances_mm), 1))
        positions = np.repeat(np.arange(len(pixels)), len(corners))
        pair_pixels = pixels[:, :, corners].swapaxes(1, 2).reshape(len(positions), -1, 2, 2)
        corners = np.tile(corners, (len(pixels), 1))
        return cls(pair_pixels, distances_mm[*corners.T], positions, corners)

    def __len__(self) -> int:
        return len(self.distances_mm)

    def __getitem__(self, indices: np.ndarray) -> "Pairs":
        return Pairs(**{name: values[indices] for name, values in vars(self).items()})


@dataclasses.dataclass(frozen=True)
class Fold:
    """The indices of the pairs that one model is trained on, and of those it is scored on."""

    training_indices: np.ndarray
    validation_indices: np.ndarray


def split_into_folds(groups: np.ndarray, fold_count: int, seed: int) -> list[Fold]:
    """Returns the folds of a shuffled group K-fold split.

    Args:
        groups: [pair] group indices from 0. A group is never divided between folds. One group
            per pair gives the paper's random split; `Pairs.positions` splits by board position.
        fold_count: K, which is 10 in Table 2.
        seed: Seeds the shuffle.
    """
    fold_by_group = np.random.default_rng(seed).permutation(groups.max() + 1) % fold_count
    fold_by_pair = fold_by_group[groups]
    return [
        Fold(np.flatnonzero(fold_by_pair != index), np.flatnonzero(fold_by_pair == index))
        for index in range(fold_count)
    ]
