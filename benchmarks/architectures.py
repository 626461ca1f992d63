"""Ten more architectures from transformers, seeded, with a symbolic batch or length. `CASES=word,word` picks some."""

import math
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks.harness import race, race_row
from benchmarks.models import cached, wrapped
from benchmarks.suites import PEERS
from benchmarks.sweeps import chosen

_IMAGE, _AUDIO, _TOKENS = (1, 3, 224, 224), (1, 48000), (1, 128)
_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
_RELATIVE = {"relative_attention": True, "position_buckets": 256, "pos_att_type": ["p2c", "c2p"], "vocab_size": 8000}
_REGNET_Y_400MF = {"depths": [1, 3, 6, 6], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}

# name: the model's class, its configuration, and the shape of its input
ARCHITECTURES = {
    "vit": ("ViTModel", _SMALL, _IMAGE),
    "swin": ("SwinModel", {}, _IMAGE),
    "convnext": ("ConvNextModel", {}, _IMAGE),
    "regnet": ("RegNetModel", _REGNET_Y_400MF, _IMAGE),
    "mobilevit": ("MobileViTModel", {}, (1, 3, 256, 256)),
    "segformer": ("SegformerForSemanticSegmentation", {"num_labels": 150}, (1, 3, 256, 256)),
    "wav2vec2": ("Wav2Vec2Model", {"num_hidden_layers": 4}, _AUDIO),
    "conformer": ("Wav2Vec2ConformerModel", {**_SMALL, "num_hidden_layers": 4, "conv_dim": [128] * 7}, _AUDIO),
    "deberta": ("DebertaV2Model", {**_SMALL, **_RELATIVE, "num_hidden_layers": 6}, _TOKENS),
    "t5": ("T5EncoderModel", {"vocab_size": 8000}, _TOKENS),
}


def feeds(name):
    rng, shape = np.random.default_rng(0), ARCHITECTURES[name][2]
    return {"x": rng.integers(0, 8000, shape) if shape is _TOKENS else rng.standard_normal(shape, np.float32)}


def _export(name, path):
    """One pass in training mode fits any batch norms to the seeded weights, so that activations keep their size."""
    import torch
    import transformers

    torch.manual_seed(0)
    kind, x = getattr(transformers, ARCHITECTURES[name][0]), torch.from_numpy(feeds(name)["x"])
    network = kind(kind.config_class(**ARCHITECTURES[name][1])).requires_grad_(False).eval()
    for layer in network.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1
    network(x)
    axes = {"x": {0: "batch"} if x.ndim == 4 else {0: "batch", 1: "length"}}
    module = wrapped(network, lambda x: network(x)[0])
    torch.onnx.export(module, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, opset_version=17)


def architecture_path(name):
    return cached(f"{name}.onnx", partial(_export, name))


def architectures(threads, rounds, workloads):
    """Errors are reported, not bounded: with seeded weights, some magnify rounding until the peers differ too."""
    speedups = []
    for name in chosen(ARCHITECTURES):
        result = race(architecture_path(name), feeds(name), PEERS, threads, rounds, math.inf)
        speedups.append(result["speedup"])
        yield race_row(f"{name}, error {result['error']:.1e}", result)
    yield f"all {len(speedups)}, geometric mean", "", "the faster peer", f"{geometric_mean(speedups):.2f}x faster"


SUITES = {"architectures": architectures}
