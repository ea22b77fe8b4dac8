"""MEMO (Zhou et al., 2023): DER with only the last stage repeated, on a trunk that trains on."""

from cil_export.methods.der import DER
from cil_export.networks.resnet import Backbone


class MEMO(DER):
    needs_stages = True

    def grow(self) -> None:
        if self.task == 1:
            whole = self.network.backbones[0]
            assert isinstance(whole, Backbone)
            self.network.trunk, self.network.backbones[0] = whole.split_last_stage()
        super().grow()
