"""Prints the kernels that some number of rows would compile after a warm-up on powers of two."""

import torch

from tests.kernels.gpu import family_launches, launches
from tests.kernels.gpu.compiling import intercept_launches

SEQUENCES = 600


def run_steps(kernels, row_counts):
    hidden, inner, *heads = launches.SHAPES["8B"]
    for rows in row_counts:
        launches.run_rowwise(kernels, hidden, inner, rows)
        launches.run_attention(kernels, *heads, rows, False, SEQUENCES)
        launches.run_attention(kernels, *heads, min(rows, SEQUENCES), True, SEQUENCES)
        layout = launches.layout_for(rows, sequences=SEQUENCES)
        family_launches.run_elementwise(kernels, rows)
        family_launches.run_delta_net(kernels, layout, rows)
        launches.run_layer(kernels, family_launches.LATENT, layout, rows, torch.int8)
    for form in ((), (torch.uint8, 128, True), (launches.FP8, 128)):
        launches.run_matmul(kernels, hidden, inner, form, row_counts)
        launches.run_experts(kernels, 12, 3, form, row_counts)


def main():
    compiled = []
    intercept_launches(90, lambda name, *_: compiled.append(name))
    for fixed in (False, True):
        kernels = launches.kernels_for(90, torch.bfloat16, fixed)
        run_steps(kernels, [2**power for power in range(14)])
        assert compiled
        compiled.clear()
        run_steps(kernels, sorted({int(1.2**power) for power in range(50)} | {17, 33, 257, 513}))
        print(compiled)


if __name__ == "__main__":
    main()
