"""Flags of `vllm serve` and `lmdeploy serve api_server`: other spellings, and advice."""

from typing import Any

import click

SPELLINGS = {
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    "--server-name": "--host",
    "--server-port": "--port",
    "--model-name": "--served-model-name",
    "--session-len": "--max-model-len",
    "--max-batch-size": "--max-num-seqs",
    "--max-prefill-token-num": "--max-num-batched-tokens",
    "--eager-mode": "--enforce-eager",
    "--adapters": "--lora-modules",
    "--api-keys": "--api-key",
    "--allow-origins": "--allowed-origins",
}

_ADVICE = {
    "is not needed: this is always on": (
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
        "--enable-prompt-tokens-details --enable-request-id-headers --enable-metrics "
        "--async-scheduling --scheduling-policy --enable-abort-handling"
    ),
    "is not needed: a quantized checkpoint is recognised from its config": "--model-format",
    "is not needed: no code from a checkpoint is ever run": "--trust-remote-code",
    "is not needed: llguidance enforces every structure": (
        "--guided-decoding-backend --structured-outputs-config"
    ),
    "is not needed: a preempted request is computed again, never swapped": (
        "--swap-space --preemption-mode"
    ),
    "is not needed: the ranks are child processes, or torchrun's": (
        "--distributed-executor-backend --disable-custom-all-reduce"
    ),
    "is not needed: give the model as the first argument": "--model",
    "is not supported: a block is 16 tokens": "--block-size --cache-block-seq-len",
    "is not supported: send a different cache_salt with each request": "--no-enable-prefix-caching",
    "is not supported: send a seed with each request": "--seed",
    "is not supported: use --gpu-memory-utilization, which is a share of the whole card and not "
    "of what the weights leave, or --kv-cache-tokens": "--cache-max-entry-count",
    "is not supported: use --kv-cache-tokens": "--num-gpu-blocks-override --kv-cache-memory-bytes",
    "is not supported: use --max-queued-requests": "--max-concurrent-requests",
    "is not supported: use --kernels": "--backend --attention-backend",
    "is not supported: use --speculative-model": "--speculative-config --speculative-algorithm",
    "is not supported: use --ssl-certfile and --ssl-keyfile": "--ssl",
    "is not supported: use --log-level": (
        "--disable-log-requests --enable-log-requests --disable-log-stats --uvicorn-log-level "
        "--max-log-len"
    ),
    "is not supported: set HF_HUB_CACHE": "--download-dir",
    "is not supported: set HF_TOKEN": "--hf-token",
    "is not supported: edit the files of a local copy of the model": (
        "--tokenizer --tokenizer-mode --hf-overrides --rope-scaling --rope-scaling-factor "
        "--generation-config --override-generation-config"
    ),
    "is not supported: use --tensor-parallel-size, and replicas behind a proxy": (
        "--pipeline-parallel-size --data-parallel-size --dp --ep --enable-expert-parallel"
    ),
    "is not supported: use --kv-cache-dtype": "--quant-policy",
    "is not needed: each token's keys and values have their own scales": "--calculate-kv-scales",
    "is not needed: --lora-modules is enough, and each adapter has its own rank and type": (
        "--enable-lora --max-lora-rank --max-cpu-loras --lora-dtype"
    ),
    "is not supported: use --quantization, or more GPUs": "--cpu-offload-gb",
}
ADVICE = {flag: advice for advice, flags in _ADVICE.items() for flag in flags.split()}
_VALUE_ADVICE = {
    "awq awq_marlin gptq gptq_marlin fp8 compressed-tensors": "a quantized checkpoint is "
    "recognised from its config; to quantize another at load, use int8 or int4",
    "fp8_e4m3 fp8_e5m2": "write fp8, which is E4M3 with a scale for each token",
    "half float": "write float16 or float32",
}


class Forgiving(click.Command):
    """A command that knows the other servers' flags, and their underscores."""

    def make_context(self, *arguments: Any, **extra: Any) -> click.Context:
        def respell(name: str) -> str:
            name = name.replace("_", "-")
            return SPELLINGS.get(f"--{name}", name).removeprefix("--")

        return super().make_context(*arguments, **extra, token_normalize_func=respell)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, [_long(word) for word in args])
        except click.NoSuchOption as error:
            if (advice := ADVICE.get(error.option_name)) is None:
                raise
            raise click.UsageError(f"{error.option_name} {advice}.") from error
        except click.BadParameter as error:
            for values, advice in _VALUE_ADVICE.items():
                if error.message.partition(" ")[0].strip("'") in values.split():
                    raise click.BadParameter(f"{advice}.", ctx, error.param) from error
            raise


def _long(word: str) -> str:
    flag, equals, value = word.partition("=")
    return word if flag.startswith("--") else SPELLINGS.get(flag, flag) + equals + value
