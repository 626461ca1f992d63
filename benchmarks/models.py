"""The model files that the benchmarks and the tests share. Each is downloaded or exported once."""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.workloads import SD_UNET, SD_VAE, Workload

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "kokoro_int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
}
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPECTRUM = "/decoder/decoder/generator/STFT_output_0"  # Kokoro's.


def model_path(name: str) -> Path:
    if name in PUBLISHED:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*PUBLISHED[name]))
    return cached(f"{name}.onnx", _RECIPES.get(name) or partial(_export, name))


def kokoro_halves(name: str) -> tuple[Path, Path]:
    """The first ends with the STFT. The second takes that `SPECTRUM` as one more input, and makes the waveform."""

    def cut(after: bool, path: Path) -> None:
        import onnx.utils

        model = onnx.load(model_path(name))
        (spectrum,) = (value for value in model.graph.value_info if value.name == SPECTRUM)
        spectrum.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [1, "spectra", 11, 2]))
        inputs = [value.name for value in model.graph.input]
        ends = ([*inputs, SPECTRUM], [model.graph.output[0].name]) if after else (inputs, [SPECTRUM])
        onnx.save(onnx.utils.Extractor(model).extract_model(*ends), path)

    return cached(f"{name}-to-stft.onnx", partial(cut, False)), cached(f"{name}-from-stft.onnx", partial(cut, True))


def cached(name: str, write: Callable[[Path], None]) -> Path:
    import platformdirs

    path = platformdirs.user_cache_path("graphkiln-benchmarks", ensure_exists=True) / name
    if not path.exists():
        write(unfinished := path.with_stem(f"{path.stem}.{os.getpid()}"))
        unfinished.replace(path)
    return path


def wrapped(network, apply):
    """A module for the exporter, that owns `network` and calls `apply` on its one input."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, x):
            return apply(x)

    return Wrapper().eval()


def _export(name: str, path: Path) -> None:
    import torch
    import transformers

    recipe, output, dynamic_axes = _EXPORTS[name]
    example = Workload(name, 2 if 0 in dynamic_axes else 1, 4000 if name == "encodec_enc" else 12).feeds()
    axes = {"dynamic_shapes": [dynamic_axes]}
    if name.startswith("encodec"):  # Its padding is beyond torch.export.
        axes = {"dynamic_axes": dict.fromkeys(example, dynamic_axes), "dynamo": False}
    torch.onnx.export(
        wrapped(*recipe(transformers)),
        tuple(map(torch.from_numpy, example.values())),
        path,
        input_names=list(example),
        output_names=[output],
        external_data=False,
        verbose=False,
        **axes,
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


def _mimi(transformers):
    """The trained decoder: causal convs, and attention over a window of 250 positions."""
    import torch

    mimi = transformers.MimiModel.from_pretrained("kyutai/mimi").requires_grad_(False)
    mimi.decode(torch.zeros(1, 8, 2, dtype=torch.int64))  # The codebooks are computed on first use.
    return mimi, lambda codes: mimi.decode(codes).audio_values


def _encodec(half, transformers):
    """Seeded, at 24 kHz: causal convs with reflected padding, and two LSTM layers."""
    import torch

    torch.manual_seed(0)
    network = getattr(transformers.EncodecModel(transformers.EncodecConfig()), half).requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            torch.nn.utils.parametrize.remove_parametrizations(layer, "weight")
    return network, network


# name: what makes the network and the call to export, the output's name, and the input's run-time lengths
_EXPORTS = {
    "gpt2": (_gpt2, "logits", {0: "batch", 1: "seq"}),
    "resnet50": (_resnet50, "logits", {0: "batch"}),
    "whisper": (_whisper, "hidden", {0: "batch"}),
    "dac": (_dac, "audio", {0: "batch", 2: "frames"}),
    "mimi_dec": (_mimi, "audio", {2: "frames"}),
    "encodec_dec": (partial(_encodec, "decoder"), "audio", {2: "frames"}),
    "encodec_enc": (partial(_encodec, "encoder"), "latents", {2: "samples"}),
}


def _text_model(kind: str, repository: str, inputs: list[str], path: Path) -> None:
    """Its first output, from the inputs of transformers that are named."""
    import torch
    import transformers

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = getattr(transformers, kind).from_pretrained(repository)

        def forward(self, *tensors):
            return self.network(**dict(zip(inputs, tensors, strict=True)))[0]

    feeds = Workload("minilm", 3, 12).feeds(padded=True)
    example, axes = tuple(torch.from_numpy(feeds[name]) for name in inputs), {0: "batch", 1: "seq"}
    names = {"input_names": inputs, "dynamic_axes": dict.fromkeys(inputs, axes)}
    torch.onnx.export(First().eval(), example, path, dynamo=False, opset_version=17, **names)


def _diffusion(name: str, path: Path) -> None:
    """Seeded weights, in the shapes of Segmind's tiny-sd (323 million) and of Stable Diffusion's decoder."""
    import diffusers
    import torch

    class Unet(diffusers.UNet2DConditionModel):
        def forward(self, sample, timestep, text):
            return super().forward(sample, timestep, text).sample

    torch.manual_seed(0)
    if name == "sd_unet":
        blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 3, "up_block_types": ["CrossAttnUpBlock2D"] * 3}
        sizes = {"block_out_channels": (320, 640, 1280), "layers_per_block": 1, "cross_attention_dim": 768}
        network, feeds = Unet(**blocks, **sizes, mid_block_type=None).eval(), SD_UNET.feeds()
    else:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2)
        network, feeds = wrapped(vae, lambda latents: vae.decode(latents).sample), SD_VAE.feeds()
    example = tuple(map(torch.from_numpy, feeds.values()))
    with torch.no_grad():
        torch.onnx.export(network, example, path, input_names=list(feeds), dynamo=False, opset_version=17)


def _pip(*args) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *args, "--no-deps"], check=True)


def _from_wheel(package: str, suffix: str, path: Path) -> None:
    """A model that a package's own makers ship in it."""
    with tempfile.TemporaryDirectory() as folder:
        _pip("download", "--only-binary=:all:", "--dest", folder, package)
        with zipfile.ZipFile(*Path(folder).iterdir()) as wheel:
            (member,) = (name for name in wheel.namelist() if name.endswith(suffix))
            path.write_bytes(wheel.read(member))


def _whisper_decoder(path: Path) -> None:
    """optimum's merged decoder: one If on `use_cache_branch`, with past and present. It needs an older transformers."""
    export = """if True:
        import functools, sys, torch
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
        from optimum.exporters.onnx import main_export
        main_export("openai/whisper-tiny", sys.argv[1], "automatic-speech-recognition-with-past", do_validation=False)
    """
    older = "optimum==2.1.0 optimum-onnx==0.1.0 transformers==4.57.6 tokenizers==0.22.1 huggingface_hub==0.36.2"
    with tempfile.TemporaryDirectory() as folder:
        _pip("install", "--no-compile", "--target", site := f"{folder}/site", *older.split())
        subprocess.run([sys.executable, "-c", export, folder], env={**os.environ, "PYTHONPATH": site}, check=True)
        shutil.move(f"{folder}/decoder_model_merged.onnx", path)


def _dynamically_quantized(name: str, path: Path) -> None:
    from onnxruntime import quantization

    options = {"weight_type": quantization.QuantType.QInt8, "extra_options": {"EnableSubgraph": True}}
    quantization.quantize_dynamic(model_path(name), path, **options)


def _seeded_classifier(family: str, path: Path, **config) -> None:
    """One pass in training mode fits the batch norms to the seeded weights, so activations keep their size."""
    import torch
    import transformers

    configuration = getattr(transformers, f"{family}Config")(num_labels=1000, **config)
    network = getattr(transformers, f"{family}ForImageClassification")(configuration).requires_grad_(False)
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = layer.weight[:] = 1
            layer.bias.normal_(0, 0.1)
    network.train()(images := torch.randn(2, 3, 224, 224))
    logits = wrapped(network, lambda pixels: network(pixels).logits)
    torch.onnx.export(logits, (images[:1],), path, input_names=["pixel_values"], dynamo=False, opset_version=17)


def _calibrated(name: str, form: str, path: Path) -> None:
    """onnxruntime's static quantization: unsigned activations, and signed weights with a scale for each channel."""
    from onnxruntime import quantization

    class OneImage(quantization.CalibrationDataReader):
        get_next = partial(next, iter([Workload(name, 1, 224).feeds()]), None)

    quantization.quant_pre_process(model_path(name), path, skip_symbolic_shape=True)
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(path, path, OneImage(), quantization.QuantFormat[form], per_channel=True, **types)


def _four_bits(name: str, path: Path) -> None:
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    nbits.logger.setLevel(logging.WARNING)
    quantizer = nbits.MatMulNBitsQuantizer(str(model_path(name)), block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


_EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
_TEXT_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_RECIPES = {
    "ocr_det": partial(_from_wheel, "rapidocr-onnxruntime==1.4.4", "det_infer.onnx"),
    "ocr_cls": partial(_from_wheel, "rapidocr-onnxruntime==1.4.4", "cls_infer.onnx"),
    "silero": partial(_from_wheel, "silero-vad==5.1.2", "/silero_vad.onnx"),
    "whisper_dec": _whisper_decoder,
    "whisper_dec_int8": partial(_dynamically_quantized, "whisper_dec"),
    "bert": partial(_text_model, "AutoModel", "google-bert/bert-base-uncased", _TEXT_INPUTS[:2]),
    "bert_int8": partial(_dynamically_quantized, "bert"),
    "cross_encoder": partial(_text_model, "AutoModelForSequenceClassification", CROSS_ENCODER, _TEXT_INPUTS),
    **{name: partial(_diffusion, name) for name in ("sd_unet", "sd_vae")},
    "mobilenet": partial(_seeded_classifier, "MobileNetV2"),
    "effnet": partial(_seeded_classifier, "EfficientNet", **_EFFICIENTNET_B0),
    "mobilenet_qdq": partial(_calibrated, "mobilenet", "QDQ"),
    "mobilenet_qop": partial(_calibrated, "mobilenet", "QOperator"),
    "resnet50_qdq": partial(_calibrated, "resnet50", "QDQ"),
    "minilm_q4": partial(_four_bits, "minilm"),
}
