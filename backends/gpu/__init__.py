"""The GPU back end. Only its compile processes and its simulator import Triton."""
