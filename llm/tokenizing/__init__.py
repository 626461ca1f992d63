"""What a tokenizer is made from: the metadata of a GGUF file, or the files of a checkpoint."""
