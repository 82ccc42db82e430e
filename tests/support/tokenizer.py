"""A byte-level tokenizer small enough to reason about: token N is byte N."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from triolet.server.text.vocabulary import _BYTE_OF

EOS, TURN = 256, 257
VOCAB_SIZE = 320  # the ids past TURN are padding, as in many real models
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@cache
def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(dict(_BYTE_OF), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>", "<|im_start|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=chat_template
    )
