"""The model files that the benchmarks and the tests share. Each is downloaded or exported once."""

import os
from pathlib import Path

import platformdirs


def model_path(name: str) -> Path:
    return {"minilm": _minilm, "gpt2": _gpt2}[name]()


def _minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def _gpt2() -> Path:
    """The logits for a whole sequence, without a KV cache."""
    path = platformdirs.user_cache_path("graphkiln-benchmarks", ensure_exists=True) / "gpt2.onnx"
    if path.exists():
        return path

    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gpt2 = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")

        def forward(self, input_ids):
            return self.gpt2(input_ids, use_cache=False).logits

    partial = path.with_name(f"{os.getpid()}.onnx")
    torch.onnx.export(
        Logits().eval(),
        (torch.ones((2, 12), dtype=torch.int64),),
        partial,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch", 1: "seq"}],
        external_data=False,
        verbose=False,
    )
    return partial.replace(path)
