"""More LoRA adapters than slots, all at once and under graphs, against their merged weights."""

import json
import tempfile
from pathlib import Path

import torch
import trio
from safetensors.torch import save_file

import triolet
from tests.gpu_check.models import on_triton
from tests.gpu_check.whole_models import SMALL
from tests.support.checkpoints import save_tiny
from tests.support.oracle import TOLERANCE, load_reference, random_prompts, scored_greedy


def save_and_merge(folder, base, rank):
    """Writes peft's format by hand, since a borrowed machine may lack peft."""
    model, tensors = load_reference(base), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            a, b = torch.randn(rank, layer.in_features), torch.randn(layer.out_features, rank)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a / 16
            tensors[f"base_model.model.{name}.lora_B.weight"] = b / 16
            layer.weight.data += b @ a / 256
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def run(rehearsal):
    torch.manual_seed(0)
    ranks, lengths = ([4], [5]) if rehearsal else ([4, 16, 40], [45, 3, 17])
    errors = []

    async def check(engine, name, model, prompt):
        reply = await engine.complete(prompt, scored_greedy(2 if rehearsal else 8), model=name)
        tokens = torch.tensor([*prompt, *reply.token_ids])
        logprobs = model(tokens[None, :-1]).logits[0].log_softmax(dim=1)
        ours = torch.tensor([entry.logprob for entry in (*reply.prompt_logprobs, *reply.logprobs)])
        errors.append((logprobs.gather(1, tokens[1:, None])[:, 0] - ours).abs().max().item())

    async def check_all(folder):
        base = save_tiny(folder / "base")
        models = {f"r{rank}": save_and_merge(folder / f"r{rank}", base, rank) for rank in ranks}
        options = on_triton(rehearsal) | SMALL | {"dtype": "float32", "max_loras": 2}
        options["lora_modules"] = {name: folder / name for name in models}
        async with triolet.open_engine(base, **options) as engine, trio.open_nursery() as nursery:
            for name, model in (*models.items(), (None, load_reference(base))):
                for prompt in random_prompts(lengths):
                    nursery.start_soon(check, engine, name, model, prompt)

    with tempfile.TemporaryDirectory() as folder:
        trio.run(check_all, Path(folder))
    assert all(error <= TOLERANCE for error in errors), errors
    return {"replies": len(errors), "largest_error": max(errors)}
