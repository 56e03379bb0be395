"""Which floating-point types a run uses."""

import copy
from dataclasses import dataclass
from typing import Self

import torch

from distrec.data.features import FeatureStore
from distrec.distributed import Communicator
from distrec.evaluation.scorer import RowSource, Scorer
from distrec.evaluation.top_k import CatalogueSearch
from distrec.kernels.cpu.processor import HAS_FAST_BF16
from distrec.models.model import Model
from distrec.models.solver import Solver


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    """Of a training step's arithmetic."""
    full: torch.dtype
    """Of the weights, the optimizer, the loss and every reported score."""

    @classmethod
    def of(cls, name: str, communicator: Communicator) -> Self:
        """Collective: on a mixed cluster, `auto` is bf16 only if every worker is fast in it."""
        if name == "auto":
            lacking = communicator.all_reduce(torch.tensor([int(not _is_fast_in_bf16(communicator.device))]))
            name = "fp32" if lacking.item() else "bf16"
        full = torch.float64 if name == "fp64" else torch.float32
        return cls(torch.bfloat16 if name == "bf16" else full, full)

    def __str__(self) -> str:
        return {torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}[self.compute]

    def search(
        self, model: Model, tables: RowSource, features: FeatureStore, communicator: Communicator
    ) -> CatalogueSearch:
        """Everything that scores with `model`, whose weights are final and in full precision."""
        model.eval().requires_grad_(False)
        has_rough = self.compute != self.full and not isinstance(model, Solver)
        rough = copy.deepcopy(model).to(self.compute) if has_rough else None
        return CatalogueSearch(Scorer(model, tables, features, communicator.device), rough, communicator)


def _is_fast_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return HAS_FAST_BF16
