"""The area of applicability in PyTorch: on a CPU it takes longer than a network on a GPU."""

import numpy as np
import torch
from torch import Tensor

from silvamap.models.applicability import Applicability

BLOCK_SIZE = 65_536  # pixels, each with up to 48 coefficients per class


class DeviceApplicability:
    """Computes `Applicability.compute_dissimilarity` on `device`, equal up to rounding."""

    def __init__(self, applicability: Applicability, device: str) -> None:
        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.float32, device=device)

        self._applicability = applicability
        self._mean = to_tensor(applicability.mean)
        self._inverse_std = to_tensor(applicability.inverse_std)
        self._discriminants = to_tensor(applicability.discriminants.T)
        self._prototypes = to_tensor(applicability.prototypes.T)
        if mahalanobis := applicability.mahalanobis:
            self._basis = to_tensor(mahalanobis.build_basis(len(applicability.mean)))
            self._whitenings = to_tensor(mahalanobis.whitenings)
            self._whitened_means = to_tensor(mahalanobis.whitened_means[..., None])

    def compute_dissimilarity(self, features: np.ndarray) -> np.ndarray:
        """Map float32 (pixels, features) to (pixels,)."""
        self._applicability.validate_feature_count(features)
        blocks = torch.from_numpy(features).to(self._mean.device).split(BLOCK_SIZE)
        distances = torch.cat([self._measure_distances(block) for block in blocks], 1)
        return self._applicability.combine_distances(*distances.cpu().numpy())

    def _measure_distances(self, features: Tensor) -> Tensor:
        centred = (features - self._mean).nan_to_num_(0, 0, 0)
        standardized = centred * self._inverse_std
        projected = standardized @ self._discriminants
        # The expanded square finds the nearest prototype, but loses the digits of its distance.
        scores = torch.addmm(
            self._prototypes.square().sum(1), projected, self._prototypes.T, alpha=-2
        )
        residuals = projected - self._prototypes[scores.argmin(1)]
        distances = [residuals.norm(dim=1), standardized.norm(dim=1)]
        if self._applicability.mahalanobis:
            whitened = self._whitenings @ (self._basis @ centred.T) - self._whitened_means
            squared_norms = whitened.square_().sum(1)
            distances.append(squared_norms[1:].amin(0) - squared_norms[0])
        return torch.stack(distances)
