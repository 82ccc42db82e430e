"""Which parts there are. A new kernel or family adds its check here."""

from tests.gpu_check.harness import Part

STAGE_SECONDS = 460  # under 8 minutes with the harness's own start

KERNELS = ("torch", "triton", "attrs")
ENGINE = (*KERNELS, "transformers", "safetensors", "trio", "sortedcontainers")
TESTS = (*KERNELS, "pytest", "hypothesis")
ORACLE = (*ENGINE, "pytest")
SERVER = (*ENGINE, "quart", "quart_trio", "hypercorn", "cattrs", "jiter", "prometheus_client")
CLIENTS = (*SERVER, "psutil")


def part(name, seconds, needs, gib=None, target=None):
    return Part(name, f"tests.gpu_check.{target or name}", seconds, needs, gib)


STAGES = {
    # These mostly wait for Triton's compiler, so they share the card, the longest first.
    "correctness": (
        part("graphs", 90, ENGINE),
        part("kernel_tests", 200, TESTS, gib=5),
        part("families_float32", 200, ORACLE, gib=2, target="whole_models:families_in_float32"),
        part("families_half", 200, ORACLE, gib=2, target="whole_models:families_in_half"),
        part("abort_storm", 120, ENGINE, gib=30),
        part("wide_model", 120, ORACLE, gib=22, target="whole_models:wide"),
        part("founding", 100, CLIENTS, gib=8),
        part("long_model", 100, ORACLE, gib=12, target="whole_models:long"),
        part("long_attention", 60, KERNELS, gib=14),
        part("adapters", 60, ORACLE, gib=2),
        part("no_sync", 100, ORACLE, gib=2),
        part("nccl", 40, KERNELS, gib=3),
        part("founding_sdk", 80, (*CLIENTS, "openai"), gib=8, target="founding:with_the_sdk"),
    ),
    # Likewise, for recurrent states, sinks, latents, deep heads, quantized KV and four-bit tables.
    "families": (
        part("attention_variants", 220, TESTS, gib=5, target="kernel_tests:attention_variants"),
        part("newer_float32", 220, ORACLE, gib=2, target="whole_models:newer_in_float32"),
        part("newer_half", 220, ORACLE, gib=2, target="whole_models:newer_in_half"),
        part("real_heads", 220, ORACLE, gib=10, target="whole_models:real_heads"),
        part("operations", 200, (*TESTS, *ENGINE), gib=5, target="kernel_tests:operations"),
        part("long_variants", 150, ENGINE, gib=20),
        part("encoders", 150, ENGINE, gib=4),
        part("images", 200, (*ORACLE, "PIL", "hypothesis"), gib=4),
        part("newer_no_sync", 150, ORACLE, gib=2, target="no_sync:newer"),
    ),
    "serving": (
        part("decode_rate", 90, ENGINE),
        part("http_load", 210, SERVER),
        part("baseline", 160, ("torch", "transformers")),
    ),
    "tuning": (
        part("tune_attention", 130, KERNELS),
        part("tune_matmul", 130, KERNELS),
        part("tune_sampling", 50, KERNELS),
        part("cpu_kernels", 150, (*ENGINE, "numba", "psutil")),
    ),
}
