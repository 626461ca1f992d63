"""The passes from a Graph to a Plan. pipeline.py orders them."""
