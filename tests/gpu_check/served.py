"""`triolet serve` on made-up weights, in a process of its own."""

from contextlib import asynccontextmanager

from tests.support.processes import TRIOLET, open_child


@asynccontextmanager
async def open_served(folder, rehearsal, *flags):
    """Gives the address. A rehearsal uses the CPU kernels: the interpreter is too slow for load."""
    flags += ("--device=cpu",) if rehearsal else ("--device=cuda", "--kernels=triton")
    flags += "--load-format=dummy", "--host=127.0.0.1", "--port=0"
    async with open_child(*TRIOLET, "serve", folder, *flags) as child:
        try:
            yield await child.address()
        finally:
            print(child.output[:2000], "...", child.output[2000:][-6000:], sep="\n")
