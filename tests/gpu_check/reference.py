"""Compares a model in half precision with transformers.

No fixed tolerance suits every model there. So both are measured against transformers in float32,
and ours may be off by only a small multiple of what transformers is off by in the same type.
"""

import torch
from transformers import AutoModelForCausalLM

import triolet
from tests.support.oracle import complete_together, scored_greedy

MARGIN = 2.5
QUANTILES = (0.5, 0.9)  # not the largest: rounding can send a token to another expert
CHUNK = 2048  # rows, which bounds the memory for attention scores and logits


async def generate(folder, prompts, max_tokens, options):
    async with triolet.open_engine(folder, **options) as engine:
        return await complete_together(engine, prompts, scored_greedy(max_tokens))


def compare(figures, folder, prompts, replies, dtype, device):
    """Prefill and decode are judged apart, since the many rows of one would hide the other."""
    for reply in replies:
        assert all(each.top[0].logprob - each.logprob < 1e-5 for each in reply.logprobs), (
            "not greedy"
        )
    ours = {
        "prefill": [entry.logprob for reply in replies for entry in reply.prompt_logprobs],
        "decode": [top.logprob for r in replies for entry in r.logprobs for top in entry.top],
    }
    exact, rounded = (
        _scores(folder, prompts, replies, kind, device)
        for kind in (torch.float32, getattr(torch, dtype))
    )
    levels, worse = torch.tensor(QUANTILES), []
    for phase, expected in exact.items():
        errors = {"triolet": torch.tensor(ours[phase]), "transformers": rounded[phase]}
        errors = {name: (scores - expected).abs() for name, scores in errors.items()}
        figures[phase] = {
            name: [round(x, 5) for x in (*error.quantile(levels).tolist(), error.max().item())]
            for name, error in errors.items()
        }
        own, theirs = (error.quantile(levels) for error in errors.values())
        if not (own <= MARGIN * theirs).all():
            worse.append(phase)
    assert not worse, f"logprob errors (median, p90, largest) are too large in {worse}: {figures}"


@torch.no_grad()
def _scores(folder, prompts, replies, dtype, device):
    """What transformers gives the very tokens that the engine scored."""
    loading = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, **loading).to(device).eval()
    prefill, decode = [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        wanted = [[token] * 3 for token in prompt[1:]]
        wanted += [[top.token_id for top in entry.top] for entry in reply.logprobs]
        tokens = torch.tensor([*prompt, *reply.token_ids[:-1]], device=device)
        chunks = tokens.split(CHUNK), torch.tensor(wanted, device=device).split(CHUNK)
        cache, scores = None, []
        for inputs, targets in zip(*chunks, strict=True):
            output = model(inputs[None], past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            scores.append(output.logits[0].float().log_softmax(dim=1).gather(1, targets).cpu())
        scores = torch.cat(scores)
        prefill.append(scores[: len(prompt) - 1, 0])
        decode.append(scores[len(prompt) - 1 :].flatten())
    return {"prefill": torch.cat(prefill), "decode": torch.cat(decode)}
