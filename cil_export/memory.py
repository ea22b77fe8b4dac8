"""The exemplar memory, filled by herding (Rebuffi et al., 2017)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cil_export.batches import Batches
from cil_export.networks.classifier import Classifier


def herd(features: np.ndarray, count: int) -> np.ndarray:
    """Pick rows one by one so that the mean of the picks stays closest to the mean of all."""
    features = features.astype(np.float64)
    mean, total = features.mean(0), np.zeros(features.shape[1])
    picks: list[int] = []
    for k in range(1, min(count, len(features)) + 1):
        distances = np.linalg.norm(mean - (features + total) / k, axis=1)
        distances[picks] = np.inf
        picks.append(int(distances.argmin()))
        total += features[picks[-1]]
    return np.array(picks, dtype=np.int64)


@torch.no_grad()
def unit_features(network: Classifier, data: Batches, indices: np.ndarray) -> Tensor:
    frozen = network.frozen_copy()
    return torch.cat([F.normalize(frozen(images).features) for images in data.in_order(indices)])


def update_memory(
    memory: np.ndarray, network: Classifier, data: Batches, new: range, per_class: int
) -> np.ndarray:
    """Old classes keep their first `per_class` exemplars; the `new` classes are herded."""
    kept = [memory[data.labels[memory] == label][:per_class] for label in range(new.start)]
    candidates = data.of_classes(new.start, new.stop)
    features = unit_features(network, data, candidates).cpu().numpy()
    for label in new:
        rows = data.labels[candidates] == label
        kept.append(candidates[rows][herd(features[rows], per_class)])
    return np.concatenate(kept)


def class_prototypes(network: Classifier, data: Batches, memory: np.ndarray) -> Tensor:
    features = unit_features(network, data, memory).cpu()
    labels = data.labels[memory]
    means = [features[labels == label].mean(0) for label in np.unique(labels)]
    return F.normalize(torch.stack(means))
