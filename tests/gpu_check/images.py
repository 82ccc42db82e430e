"""Each family that reads images against transformers in float32, through graphs."""

import tempfile
from functools import partial
from pathlib import Path

import trio

from tests.gpu_check.models import on_triton
from tests.gpu_check.report import REPORT
from tests.model.test_images import TALL, WIDE, check_family
from tests.support.images import READERS, picture, save_reader


def run(rehearsal):
    images = [picture(0, 16, 16)] if rehearsal else [WIDE, TALL]
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 29, "max_model_len": 512}
    for name in ["qwen3_vl"] if rehearsal else READERS:
        with REPORT.case(name), tempfile.TemporaryDirectory() as folder:
            given = save_reader(Path(folder), name), name, images
            trio.run(partial(check_family, *given, **on_triton(rehearsal) | options))
    return REPORT.figures
