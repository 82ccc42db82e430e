"""LoRA adapters that peft makes and saves. peft is also the oracle for them."""

from tests.support.oracle import load_reference


def save_adapter(folder, base, *, seed=0, spread=0.05, **settings):
    """With random factors. Returns peft's model."""
    import peft
    import torch

    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = peft.get_peft_model(load_reference(base), peft.LoraConfig(**settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=spread)
    model.save_pretrained(folder)
    return model.eval()


def train_adapter(folder, base, tokens, steps):
    """One that has learnt to go on as `tokens` do."""
    import peft
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(load_reference(base), settings)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    batch = torch.tensor([tokens])
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return model.eval()
