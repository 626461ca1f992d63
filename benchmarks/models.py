"""The model files that the benchmarks and the tests share. Each is downloaded or exported once."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks.workloads import Workload

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}
SPECTRUM = "/decoder/decoder/generator/STFT_output_0"  # Kokoro's.


def model_path(name: str) -> Path:
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*PUBLISHED[name]))
    return cached(f"{name}.onnx", partial(_export, name))


def kokoro_halves() -> tuple[Path, Path]:
    """The first ends with the STFT. The second takes that `SPECTRUM` as one more input, and makes the waveform."""

    def cut(after: bool, path: Path) -> None:
        import onnx.utils

        model = onnx.load(model_path("kokoro"))
        (spectrum,) = (value for value in model.graph.value_info if value.name == SPECTRUM)
        spectrum.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [1, "spectra", 11, 2]))
        inputs = [value.name for value in model.graph.input]
        ends = ([*inputs, SPECTRUM], [model.graph.output[0].name]) if after else (inputs, [SPECTRUM])
        onnx.save(onnx.utils.Extractor(model).extract_model(*ends), path)

    return cached("kokoro-to-stft.onnx", partial(cut, False)), cached("kokoro-from-stft.onnx", partial(cut, True))


def cached(name: str, write: Callable[[Path], None]) -> Path:
    path = platformdirs.user_cache_path("graphkiln-benchmarks", ensure_exists=True) / name
    if not path.exists():
        write(unfinished := path.with_stem(f"{path.stem}.{os.getpid()}"))
        unfinished.replace(path)
    return path


def _export(name: str, path: Path) -> None:
    import torch
    import transformers

    recipe, output, dynamic_axes = _EXPORTS[name]
    network, apply = recipe(transformers)

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return apply(x)

    example = Workload(name, 2, 12).feeds()
    torch.onnx.export(
        Wrapper().eval(),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_shapes=[dynamic_axes],
        external_data=False,
        verbose=False,
    )


def _gpt2(transformers):
    """The logits for a whole sequence, without a KV cache."""
    gpt2 = transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    return gpt2, lambda ids: gpt2(ids, use_cache=False).logits


def _resnet50(transformers):
    resnet = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return resnet, lambda pixels: resnet(pixels).logits


def _whisper(transformers):
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return encoder, lambda features: encoder(features).last_hidden_state


def _dac(transformers):
    """The 24 kHz decoder, from codes to audio. Its weights are seeded, at scales that reach the bends of Snake."""
    import torch

    torch.manual_seed(0)
    config = transformers.DacConfig(sampling_rate=24_000, n_codebooks=32, downsampling_ratios=[2, 4, 5, 8])
    dac = transformers.DacModel(config).requires_grad_(False)
    for name, weight in dac.named_parameters():
        if name.endswith("alpha"):
            weight.uniform_(0.5, 1.5)
        else:
            deviation = 0.02 if name.endswith("bias") else 1 if "codebook" in name else 0.6 / weight[0].numel() ** 0.5
            weight.normal_(0, deviation)
    return dac, lambda codes: dac.decode(audio_codes=codes).audio_values


# name: what makes the network and the call to export, the output's name, and the input's run-time lengths
_EXPORTS = {
    "gpt2": (_gpt2, "logits", {0: "batch", 1: "seq"}),
    "resnet50": (_resnet50, "logits", {0: "batch"}),
    "whisper": (_whisper, "hidden", {0: "batch"}),
    "dac": (_dac, "audio", {0: "batch", 2: "frames"}),
}
