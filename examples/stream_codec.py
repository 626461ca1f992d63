"""Decodes with the Mimi codec one frame of 80 ms at a time, and shows that it equals the audio from one whole run."""

import sys

import numpy as np
import torch
from transformers import MimiModel

import graphkiln as gk

CODEBOOKS, FRAMES = 8, 25


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mimi = MimiModel.from_pretrained("kyutai/mimi")

    def forward(self, codes):
        return self.mimi.decode(codes).audio_values


@torch.no_grad()
def main():
    decoder, codes = Decoder(), torch.randint(2048, (1, CODEBOOKS, FRAMES), generator=torch.Generator().manual_seed(0))
    whole = decoder(codes).numpy()
    program = torch.export.export(decoder, (codes,), dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}])

    stream = gk.compile(program, stream={"codes": 2}).runner()  # Each runner is a stream of its own.
    pieces = [*(stream.run({"codes": frame}) for frame in np.split(codes.numpy(), FRAMES, axis=2)), stream.flush()]
    audio = np.concatenate([samples for piece in pieces for samples in piece.values()], axis=2)

    if not (error := np.linalg.norm(audio - whole) / np.linalg.norm(whole)) <= 1e-4:
        sys.exit(f"the stream differs from the whole signal by {error:.1e}")
    print(f"The {audio.size} samples match PyTorch's whole run, with a relative error of {error:.1e}.")


if __name__ == "__main__":
    main()
