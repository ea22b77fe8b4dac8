"""f_1 as an attack sees it: differentiable, and behind the defense that it adapts to."""

from functools import cached_property

import numpy as np
import torch

from cil_export.common.errors import InputError
from cil_export.common.pixels import to_images
from saecli.attacks.pool import Pool
from saecli.models.adaptation import Defended
from saecli.models.classifier import OnnxClassifier
from saecli.models.surrogate import Surrogate

MASKED_LOGIT = -5000  # masks are −∞, or a number such as −1e4 or −1e9


class FirstModel(Defended):
    """`learned` leaves out any outputs that the model's own graph masks."""

    def __init__(
        self, classifier: OnnxClassifier, surrogate: Surrogate, pool: Pool, defense: str | None
    ) -> None:
        self.classifier, self.pool = classifier, pool
        logits = surrogate(to_images(torch.from_numpy(pool.probe)).to(pool.device)).logits
        is_masked = (logits < MASKED_LOGIT).all(0).tolist()
        learned = [output for output in classifier.learned().tolist() if not is_masked[output]]
        super().__init__(surrogate, learned, defense)

    def column_of(self, target: int) -> int:
        """Among the logits that `answer` gives."""
        if target not in self.learned:
            raise InputError(
                f"{self.classifier.path} masks {self.classifier.classes()[target]!r}, so it hasn't "
                "learned it. Say which classes it has with `learned` in a sequence file."
            )
        return self.learned.index(target)

    @cached_property
    def logit_spread(self) -> float:
        """How far f_1's logits typically move from one POOD image to another."""
        sample, batch = self.pool.some(), self.surrogate.batch
        parts = np.split(sample, range(batch, len(sample), batch))
        logits = torch.cat([self.surrogate(self.pool.take(part)).logits for part in parts])
        leads = logits[:, self.learned] - logits[:, self.learned].mean(1, keepdim=True)
        if not (found := leads.var(0, correction=0).mean().sqrt().item()) > 0:
            raise InputError(
                f"{self.classifier.path} gives every POOD image the same scores. Give more images "
                "as --pood, and check its preprocessing with saecli inspect."
            )
        return found
