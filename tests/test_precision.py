import runpy

import pytest
import torch

from distrec.kernels.cpu import processor


@pytest.mark.parametrize(
    ("instructions", "is_fast"),
    [
        (["sse4a", "avx2"], False),  # Zen 3
        (["sse4a", "avx512_bf16"], True),  # Zen 4
        (["avx512_bf16"], False),  # a Xeon whose AMX is hidden from its guests
        (["avx512_bf16", "amx_bf16"], True),
        (["neon", "bf16"], False),
    ],
)
def test_bf16_is_the_default_only_where_it_is_fast(monkeypatch, instructions, is_fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(instructions, True))
    assert runpy.run_path(processor.__file__)["HAS_FAST_BF16"] is is_fast
