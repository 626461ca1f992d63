"""The blocks that the families of transformers are made of."""
