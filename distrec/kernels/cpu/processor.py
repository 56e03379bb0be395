"""What this CPU's matrix products are fast in."""

import torch

_CAPABILITIES = torch.cpu.get_capabilities()

IS_AMD = bool(_CAPABILITIES.get("sse4a"))  # no other maker has those instructions
# Intel's have AVX-512's bf16 too, but at about half the speed of their fp32.
HAS_FAST_BF16 = bool(_CAPABILITIES.get("amx_bf16") or (IS_AMD and _CAPABILITIES.get("avx512_bf16")))
