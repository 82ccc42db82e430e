"""Made-up pictures, tiny models that read them, and what transformers makes of both."""

import base64
import io
import json

import numpy as np
from PIL import Image

from tests.support.checkpoints import TINY, save_tiny
from tests.support.families import WRAPPERS
from tests.support.real_templates import real_templates
from tests.support.tokenizer import TURN, byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, OPENING, CLOSING = range(TURN + 1, TURN + 4)
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"

_SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 4, "image_size": 48}
_QWEN = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
_NORMALISED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_AS_IDEFICS = (
    ["<image>", "<fake_token_around_image>", "<global-img>"],
    {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}},
    _SIGLIP,
    {"scale_factor": 3},
)
_AS_QWEN = (
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    {"size": {"shortest_edge": 256, "longest_edge": 4096}, "patch_size": 4},
    _QWEN,
    {"vision_start_token_id": OPENING, "vision_end_token_id": CLOSING},
)
# The processor and the template; then tokens, and settings of the processor, tower and model.
READERS = {
    "idefics3": ("Idefics3", "idefics3", *_AS_IDEFICS),
    "smolvlm": ("SmolVLM", "smolvlm", *_AS_IDEFICS),
    "gemma3": (
        "Gemma3",
        "gemma3",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        {"size": {"height": 48, "width": 48}},
        _SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 16, "boi_token_index": OPENING, "eoi_token_index": CLOSING},
    ),
    "qwen3_vl": ("Qwen2VL", "qwen3_vl", *_AS_QWEN),
    "qwen3_5": ("Qwen2VL", "qwen3_5_nothink", *_AS_QWEN),
}


def picture(seed, width=60, height=40):
    """Smooth, so that it survives a lossy format."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A user's turn of texts and images."""
    typed = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": typed}]


def processor_of(folder, name):
    import transformers

    return getattr(transformers, f"{READERS[name][0]}ImageProcessorPil").from_pretrained(folder)


def save_reader(folder, name):
    import torch
    from safetensors.torch import load_file, save_file

    _, template, tokens, processor, vision, own = READERS[name]
    text = WRAPPERS[name][1] if name in WRAPPERS else {"model_type": "llama"}
    own = own | {"image_token_index" if name == "gemma3" else "image_token_id": IMAGE}
    own["pad_token_id"] = None
    save_tiny(folder, name, text_config=TINY | text, vision_config=vision, **own)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for key, tensor in tensors.items():  # a tower starts so small that its faults would not show
        if tensor.ndim > 1 and any(word in key for word in ("vis", "connector", "multi_modal")):
            tensors[key] = (0.15 * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    source = real_templates().get(template, PLAIN_TEMPLATE)  # a GPU machine has none
    tokenizer = byte_tokenizer.__wrapped__(source)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | _NORMALISED))
    return folder


def with_images(reference, processor, images):
    """The model as a function of tokens, for `assert_matches_reference`."""
    given = dict(processor(images=[images], return_tensors="pt"))
    family = reference.config.model_type
    types = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    given.pop("num_crops", None)

    def run(tokens):
        marks = {types: (tokens == reference.config.image_token_id).int()}
        return reference(
            input_ids=tokens, **given, **{} if family in ("idefics3", "smolvlm") else marks
        )

    return run
