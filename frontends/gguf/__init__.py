"""GGUF files of Llama-family language models."""
