from functools import partial

import torch


def compressor(ratio, coff, packed):
    indices, width = partial(torch.empty, dtype=torch.int32), coff * 512
    rows = (256 // ratio + 2,) if packed else (2, 128 // ratio)
    x, weight = torch.zeros((256, 16) if packed else (2, 128, 16)).bfloat16(), torch.zeros(width, 16).bfloat16()
    arguments = {"x": x, "wkv": weight, "wgate": weight, "ape": torch.empty(ratio, width), "cmp_ratio": ratio}
    arguments |= {"norm_weight": torch.empty(512), "state_cache": torch.empty(32, 16, 2 * width), "coff": coff}
    arguments |= {"rope_sin": torch.empty(*rows, 64), "rope_cos": torch.empty(*rows, 64), "start_pos": indices(2)}
    return arguments | {"state_block_table": indices(2, 8), "cu_seqlens": indices(3) if packed else None}


CALLS = {
    "compressor-r4-packed": ("compressor", partial(compressor, 4, 2, True), False),
    "compressor-r128": ("compressor", partial(compressor, 128, 1, False), False),
}
