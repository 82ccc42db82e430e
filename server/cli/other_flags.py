"""The flags of vLLM, LMDeploy and llama-server that Triolet lacks, and what to say about each.

`--flag` stands alone, and `--flag=` takes a value. `--flag=PATTERN` means only the values that
match, so a flag can be in both tables. docs/moving.md lists them all.
"""

# These ask for what Triolet does anyway, so they get a warning.
NOT_NEEDED = {
    "this is always on": (
        "--enable-prefix-caching --enable-chunked-prefill --enable-auto-tool-choice "
        "--enable-prompt-tokens-details --enable-request-id-headers --enable-metrics "
        "--async-scheduling --scheduling-policy=priority --enable-abort-handling "
        "--jinja -cb --cont-batching --cache-prompt --metrics -kvu --kv-unified"
    ),
    "this is the default": (
        "--block-size=16 --cache-block-seq-len=16 --pipeline-parallel-size=1 "
        "--data-parallel-size=1 --dp=1 --ep=1 --cpu-offload-gb=0 --quant-policy=0 "
        "--tokenizer-mode=auto --generation-config=auto --no-context-shift --ctx-size=0 "
        "--threads=-1"
    ),
    "a quantized checkpoint is recognised from its config": (
        "--model-format= --quantization=(awq|gptq)(_marlin)?|compressed-tensors|gguf"
    ),
    "a model's tasks are recognised from its files": (
        "--embedding --embeddings --rerank --reranking"
    ),
    "no code from a checkpoint is ever run": "--trust-remote-code",
    "llguidance enforces every structure": (
        "--guided-decoding-backend= --structured-outputs-config.backend= "
        r'--structured-outputs-config=\{\s*"backend"\s*:\s*"[^"]*"\s*\}'
    ),
    "a preempted request is computed again, never swapped": "--swap-space= --preemption-mode=",
    "the ranks are child processes, or torchrun's": (
        "--distributed-executor-backend=mp|uni|external_launcher --disable-custom-all-reduce"
    ),
    "each token's keys and values have their own scales": "--calculate-kv-scales",
    "--lora-modules is enough; an adapter has its own rank, and its type follows --dtype": (
        "--enable-lora --max-lora-rank= --max-cpu-loras= --lora-dtype="
    ),
    "the whole model runs on --device, which is the GPU if there is one": (
        r"--n-gpu-layers=all|auto|-1|99|[1-9]\d\d+"
    ),
    "--kernels chooses how attention runs": "--flash-attn=on|auto|true|1",
}

# These ask for something else, so they end the start.
UNSUPPORTED = {
    "a block is 16 tokens": "--block-size= --cache-block-seq-len=",
    "a request's priority always counts; requests of equal priority start in order": (
        "--scheduling-policy="
    ),
    "send a different cache_salt with each request": "--no-enable-prefix-caching --no-cache-prompt",
    "send a seed with each request": "--seed=",
    "use --gpu-memory-utilization, which is a share of the whole card and not of what the weights "
    "leave, or --kv-cache-tokens": "--cache-max-entry-count=",
    "use --kv-cache-tokens": "--num-gpu-blocks-override= --kv-cache-memory-bytes=",
    "llama-server's slots share it; give the total as --kv-cache-tokens, and the most for one "
    "request as --max-model-len": "--ctx-size=",
    "use --max-queued-requests": "--max-concurrent-requests=",
    "use --max-num-batched-tokens": "-b= --batch-size= -ub= --ubatch-size=",
    "use --kernels": "--backend= --attention-backend= --flash-attn=",
    "use --speculative-model": "--speculative-config= --speculative-algorithm=",
    "use --reasoning-parser; the back end is always llguidance": "--structured-outputs-config=",
    "use --reasoning-parser": "--reasoning-format=",
    "use --ssl-certfile and --ssl-keyfile": "--ssl",
    "use --log-level": (
        "--disable-log-requests --enable-log-requests --disable-log-stats --uvicorn-log-level= "
        "--max-log-len= -v --verbose --log-disable"
    ),
    "use --override-generation-config, or send it with each request": (
        "--generation-config= --temperature= --top-k= --top-p= --min-p= --repetition-penalty= "
        "--max-tokens="
    ),
    "send it with each request": "--presence-penalty= --frequency-penalty=",
    "use --default-chat-template-kwargs": "--chat-template-kwargs=",
    "set HF_HUB_CACHE": "--download-dir=",
    "set HF_TOKEN": "--hf-token= -hft=",
    "set OMP_NUM_THREADS; the default is a thread for each core": (
        "--threads= -tb= --threads-batch="
    ),
    "give the model as OWNER/REPO:FILE": "-hff= --hf-file=",
    "edit the files of a local copy of the model": (
        "--tokenizer= --tokenizer-mode= --hf-overrides= --rope-scaling= --rope-scaling-factor="
    ),
    "use --tensor-parallel-size, and replicas behind a proxy": (
        "--pipeline-parallel-size= --data-parallel-size= --dp= --ep= --enable-expert-parallel "
        "-sm= --split-mode= -ts= --tensor-split="
    ),
    "the ranks are child processes; for several machines, use torchrun": (
        "--distributed-executor-backend="
    ),
    "use --kv-cache-dtype": "--quant-policy= -ctk= --cache-type-k= -ctv= --cache-type-v=",
    "write fp8, which is E4M3 with a scale for each token": "--kv-cache-dtype=fp8_e5m2",
    "an FP8 checkpoint is recognised from its config; to quantize another at load, use int8 or "
    "int4": "--quantization=fp8",
    "use --quantization, or more GPUs": "--cpu-offload-gb= -cmoe --cpu-moe -ncmoe= --n-cpu-moe=",
    "a model is not split between the CPU and a GPU; use --device cpu or --device cuda": (
        "--n-gpu-layers="
    ),
    "use --lora-modules NAME=PATH, with peft's files and not a GGUF adapter": (
        "--lora= --lora-scaled="
    ),
    "only a GGUF file's text model is read; for images, serve the safetensors": "-mm= --mmproj=",
    "a reply ends when the context is full; a request may send truncate_prompt_tokens": (
        "--context-shift"
    ),
    "the weights are loaded in one way only; leave it out": ("--mlock --no-mmap -lm= --load-mode="),
}
