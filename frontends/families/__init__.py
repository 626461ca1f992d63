"""One file for each family of models, which serves GGUF files and Hugging Face folders alike."""
