"""Random matrices in GGUF's quantized types, most of which the gguf package cannot write."""

import gguf
import torch

# Where a block's float16 numbers are.
_HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
KINDS = list(_HALVES)


def random_blocks(name, outputs, inputs):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    generator = torch.Generator().manual_seed(size)
    count = outputs * inputs // block
    stored = torch.randint(256, (count, size), generator=generator, dtype=torch.uint8)
    for at in _HALVES[name]:
        scales = torch.randn(count, 1, generator=generator) / block
        stored[:, at : at + 2] = scales.half().view(torch.uint8)
    if name == "MXFP4":
        stored[:, 0] = 120 + stored[:, 0] % 6
    return stored.view(outputs, -1)
