"""GGUF, the format of llama.cpp: one file with the config, the tokenizer and the weights."""
