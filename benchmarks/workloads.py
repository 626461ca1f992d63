"""The workloads: a model, and seeded inputs of one size."""

from dataclasses import dataclass, replace

import numpy as np

_DAC_FRAMES_A_SECOND = 75
_CLASSIFIERS = "resnet50", "mobilenet", "effnet"


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    length: int  # In tokens, phonemes or frames; of an image, its side.

    @property
    def float_twin(self) -> "Workload":
        """The same on the model that a quantized file was made from. Any other is its own twin."""
        stem, _, suffix = self.model.rpartition("_")
        return replace(self, model=stem) if suffix in ("int8", "q4", "qdq", "qop") else self

    def __str__(self) -> str:
        if self in (*SMALL_NETWORKS, *QUANTIZED, KOKORO_INT8) and self.float_twin.model != "minilm":
            return self.model.replace("_", "-")
        sizes = {
            "whisper": f"{self.length / 100:g}s",
            "dac": f"{self.length / _DAC_FRAMES_A_SECOND:g}s",
            "resnet50": self.batch,
            **dict.fromkeys(("sd_unet", "sd_vae"), 8 * self.length),  # The side of the image that the latents make.
            **dict.fromkeys(("piper", "kokoro"), self.length),
        }
        return f"{self.model.replace('_', '-')}-{sizes.get(self.model, f'{self.batch}x{self.length}')}"

    @property
    def tolerance(self) -> float:
        """Of the relative L2 error against onnxruntime."""
        return 1e-3 if self.model == "piper" else 1e-4

    def feeds(self, padded: bool = False, seed: int = 0) -> dict[str, np.ndarray]:
        """With `padded`, each row of tokens after the first is shorter than the batch."""
        rng, batch, length = np.random.default_rng(seed), self.batch, self.length
        tokens = rng.integers(1000, 20000, (batch, length))
        mask = np.ones_like(tokens)
        if padded:
            mask[1:] = np.arange(length) < rng.integers(1, length + 1, (batch - 1, 1))
        falling = (np.arange(length) < np.linspace(length, length // 8, batch)[:, None]).astype(np.int64)
        phonemes = rng.integers(14, 60, (1, length))

        def noise(deviation, *shape):
            return rng.normal(0, deviation, shape).astype(np.float32)

        return {
            "minilm": lambda: {"input_ids": tokens * mask, "attention_mask": mask, "token_type_ids": 0 * tokens},
            "bert": lambda: {"input_ids": tokens * falling, "attention_mask": falling},
            "gpt2": lambda: {"input_ids": tokens * mask},
            "whisper": lambda: {"input_features": noise(0.5, batch, 80, 3000)},
            **dict.fromkeys(_CLASSIFIERS, lambda: {"pixel_values": noise(1, batch, 3, 224, 224)}),
            "ocr_det": lambda: {"x": np.tile(_page(length), (batch, 3, 1, 1))},
            "ocr_cls": lambda: {"x": rng.uniform(-1, 1, (batch, 3, 48, length)).astype(np.float32)},
            "sd_unet": lambda: {
                "sample": noise(1, batch, 4, length, length),
                "timestep": np.float32([500]),
                "text": noise(1, batch, 77, 768),
            },
            "sd_vae": lambda: {"latents": noise(1, batch, 4, length, length)},
            "dac": lambda: {"codes": rng.integers(0, 1024, (batch, 32, length))},
            "mimi_dec": lambda: {"codes": rng.integers(0, 2048, (batch, 8, length))},
            "encodec_dec": lambda: {"latents": noise(1, batch, 128, length)},
            "encodec_enc": lambda: {"audio": noise(0.3, batch, 1, length)},
            # The scales turn off both of the voice's noises, so that engines can be compared.
            "piper": lambda: {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])},
            "kokoro": lambda: {"input_ids": phonemes, "style": noise(0.1, 1, 256), "speed": np.float32([1])},
        }[self.float_twin.model]()


def _page(width: int) -> np.ndarray:
    """Three lines of dark marks on white, in which a detector finds text."""
    page = np.ones((320, width), np.float32)
    marks = np.kron(np.random.default_rng(0).integers(0, 2, (3, 5, 40)), np.ones((5, 5)))
    for top, line in zip((40, 130, 230), marks, strict=True):
        page[top : top + 25, 60:260] -= 2 * line
    return page


MINILM = (Workload("minilm", 1, 16), Workload("minilm", 1, 128), Workload("minilm", 16, 64))
DAC, PIPER = Workload("dac", 1, _DAC_FRAMES_A_SECOND), Workload("piper", 1, 100)
BERT, BERT_INT8 = Workload("bert", 8, 256), Workload("bert_int8", 8, 256)  # Padded to the longest row.
RESNET = Workload("resnet50", 1, 224)
WORKLOADS = (*MINILM, Workload("gpt2", 1, 64), Workload("whisper", 1, 3000), RESNET, DAC, PIPER)
SD_UNET, SD_VAE = Workload("sd_unet", 1, 64), Workload("sd_vae", 1, 32)
DENSE = (MINILM[2], BERT, Workload("whisper", 1, 3000), RESNET, SD_UNET)  # Nearly all their time is in large products.
KOKORO = Workload("kokoro", 1, 100)  # Apart from the rest, since no two engines agree on its waveform.
KOKORO_INT8 = replace(KOKORO, model="kokoro_int8")
SMALL_NETWORKS = (
    Workload("mobilenet", 1, 224),
    Workload("effnet", 1, 224),
    Workload("ocr_det", 1, 480),
    Workload("ocr_cls", 2, 192),
)
QUANTIZED = (
    Workload("minilm_int8", 1, 128),
    Workload("minilm_int8", 16, 64),
    Workload("minilm_q4", 1, 128),
    *(Workload(name, 1, 224) for name in ("resnet50_qdq", "mobilenet_qdq", "mobilenet_qop")),
)


def among(chosen: list[Workload], *wanted: Workload) -> list[Workload]:
    return [workload for workload in wanted if workload in chosen]


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    assert actual.shape == expected.shape, f"the shape is {actual.shape}, not {expected.shape}"
    return float(np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64)))
