"""Universal PGD: signed gradient steps on f_1's cross-entropy."""

import torch

import saecli


class UniversalPgd(saecli.Universal):
    # saecli passes what the parameters name, and nothing else.
    def __init__(self, settings, target, pool, model):
        column = model.column_of(target)

        def loss(images, indices):
            return -model.answer(images).logits.log_softmax(1)[:, column]

        super().__init__([saecli.Term("surrogate", 1, loss)], pool.size, settings)

    def perturb(self, batch):
        return (batch.clean + self.delta).clamp(0, 1)

    def optimisers(self, rate):
        return [torch.optim.SGD([self.delta], rate * self.settings.eps / 255)]

    def adjust_gradients(self, gradients):
        gradients["surrogate"][0].sign_()


PGD = saecli.Attack(
    "Universal PGD",
    UniversalPgd,
    quick=saecli.Recipe(batch_size=16, rate=0.1, steps=600, pood_images=3000, decays=True),
    options=("defense",),
)
