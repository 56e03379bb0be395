"""What this machine can do at best, on all its cores."""

import os
import re
import timeit
from pathlib import Path

import psutil
import torch

from distrec.distributed import SingleProcess
from distrec.models.linear import product
from distrec.training.precision import Precision

PRECISIONS = list(dict.fromkeys([str(Precision.of("auto", SingleProcess())), "fp32"]))
"""The default's comes first."""


def name():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores of {model[1] if model else os.uname().machine} with {memory:.0f} GiB"


def rates():
    """Operations a second in a large matrix product, by precision; and bytes read and written in a copy."""

    def seconds(work):
        return min(timeit.repeat(work, number=1, repeat=15))

    found = {}
    for precision in PRECISIONS:
        matrix = torch.randn(1536, 1536).to(Precision.of(precision, SingleProcess()).compute)
        found[precision] = 2 * 1536**3 / seconds(lambda matrix=matrix: product(matrix, matrix.T))
    source, target = torch.ones(2, 1 << 26)
    return found | {"memory": 2 * source.nbytes / seconds(lambda: target.copy_(source))}


def describe(rates):
    products = " and ".join(
        f"{rates[each] / 1e9:.0f} GFLOP/s in {each}" for each in rates if each != "memory"
    )
    return f"matrix products reach {products}, and a copy {rates['memory'] / 1e9:.0f} GB/s"
