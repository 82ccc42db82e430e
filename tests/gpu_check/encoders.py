"""Each encoder family against transformers in float32, through padded steps and graphs."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import trio
from transformers import AutoModel, AutoTokenizer

import triolet
from tests.gpu_check.models import on_triton
from tests.gpu_check.report import REPORT
from tests.support.encoders import FAMILIES, save_encoder, texts_of

TOLERANCES = {"float32": 1e-3, "float16": 0.02}
BASE = {"hidden_size": 768, "num_attention_heads": 12, "initializer_range": 0.03}


def run(rehearsal):
    texts = texts_of(1, 9) if rehearsal else texts_of(126, 1, *range(2, 120, 3))

    async def embed(folder, dtype):
        options = on_triton(rehearsal) | {"dtype": dtype, "max_num_batched_tokens": 512}
        async with triolet.open_engine(folder, **options) as engine:
            return await engine.embed(texts)

    for family in FAMILIES[:1] if rehearsal else FAMILIES:
        with REPORT.case(family) as figures, tempfile.TemporaryDirectory() as folder:
            save_encoder(Path(folder), family, **{} if rehearsal else BASE)
            model, tokenize = (
                AutoModel.from_pretrained(folder),
                AutoTokenizer.from_pretrained(folder),
            )
            with torch.no_grad():
                states = [model(**tokenize(text, return_tensors="pt"))[0][0] for text in texts]
            expected = torch.stack([each.mean(dim=0) for each in states]).numpy()
            for dtype in ["float16"] if rehearsal else TOLERANCES:
                figures[dtype] = float(np.abs(trio.run(embed, folder, dtype) - expected).max())
                assert figures[dtype] < TOLERANCES[dtype]
    return REPORT.figures
