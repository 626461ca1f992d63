"""A model as it is published: its config and its tensors, whatever holds them."""
