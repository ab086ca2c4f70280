"""Out-of-distribution (OOD) detection by the Mahalanobis distance of embeddings from the training set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from overflight.core.arrays import Array

_FEATURE_COUNT = 150
"""The leading features come from early layers, which respond to texture and scale. Late layers do not."""
_MAX_PRINCIPAL_COMPONENTS = 24


@dataclass(frozen=True)
class OODDetector:
    """A Gaussian over the student's embeddings, with full covariance along the principal components only."""

    mean: Array
    scale: Array
    directions: Array
    variances: Array
    """The variance along each of `directions`, followed by the total residual variance."""

    @classmethod
    def from_embeddings(cls, embeddings: Array) -> Self:
        """Fit the Gaussian to the training set's `embeddings`, (tiles, features)."""
        embeddings = embeddings[:, :_FEATURE_COUNT]
        mean, std = embeddings.mean(axis=0), embeddings.std(axis=0)
        scale = std + 0.1 * np.median(std) + 1e-6
        standardised = (embeddings - mean) / scale
        _, singular_values, directions = np.linalg.svd(standardised, full_matrices=False)
        component_count = min(_MAX_PRINCIPAL_COMPONENTS, len(embeddings) // 4)
        variances = singular_values**2 / len(embeddings)
        arrays = (
            mean,
            scale,
            directions[:component_count],
            np.append(variances[:component_count], variances[component_count:].sum()) + 1e-6,
        )
        return cls(*(array.astype(np.float32) for array in arrays))

    def compute_distances(self, embeddings: Array) -> Array:
        """Return the distance of each of `embeddings`, (tiles, features). It is near 1 in distribution."""
        standardised = (embeddings[:, : len(self.mean)] - self.mean) / self.scale
        squared_projections = (standardised @ self.directions.T) ** 2
        residual_distance = ((standardised**2).sum(axis=1) - squared_projections.sum(axis=1)) / self.variances[-1]
        subspace_distance = (squared_projections / self.variances[:-1]).sum(axis=1) / max(len(self.directions), 1)
        return np.asarray(np.sqrt((subspace_distance + residual_distance).clip(0) / 2))

    def save_npz(self, path: Path) -> None:
        """Write the mean, scale, principal components and variances to the `.npz` file `path`."""
        np.savez(path, **vars(self))

    @classmethod
    def from_npz(cls, path: Path) -> Self:
        """Read a detector that `save_npz` wrote to `path`."""
        with np.load(path) as arrays:
            return cls(**arrays)
