"""Embeds each line of a corpus with MiniLM, on Ray Data, into Parquet files. It needs the `ray` extra."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln as gk

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


class Embedder(gk.Predictor):
    """Adds to each `text` its `embedding`: the mean of its tokens' states, at unit length."""

    def __init__(self, model, tokenizer):
        super().__init__(model)
        self.tokenizer = tokenizer

    def __call__(self, batch):
        encodings = self.tokenizer.encode_batch(list(batch["text"]))
        ids, mask = (np.array([getattr(each, field) for each in encodings]) for field in ("ids", "attention_mask"))
        states = self.model(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        total = states.sum(axis=1, where=mask[..., None] == 1)
        return {**batch, "embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}


def read_tokenizer(path: str):
    """The settings go into the JSON, which is the same before and after tokenizers 1.0."""
    described = json.loads(Path(path).read_bytes())
    described["truncation"] = {"max_length": MAX_TOKENS, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    described["padding"] = {"strategy": "BatchLongest", **padding}  # A new length compiles nothing.
    tokenizer = Tokenizer.from_str(json.dumps(described))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="a text file, or a folder of them, with a passage on each line")
    parser.add_argument("-o", "--output", type=Path, default="embeddings", help="a new folder")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--cpus", type=int, help="for each actor; default: an equal share of all but one")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--model", default=f"hf://{REPOSITORY}/onnx/model.onnx")
    parser.add_argument("--tokenizer", help="the path of a tokenizer.json; default: MiniLM's")
    args = parser.parse_args(argv)
    if args.output.exists():
        sys.exit(f"{args.output} exists; choose another --output")
    if not args.corpus.exists():
        sys.exit(f"there is no {args.corpus}")

    tokenizer = read_tokenizer(args.tokenizer or hf_hub_download(REPOSITORY, "tokenizer.json"))
    # Once, here. The actors on a node share one copy of it, in the object store.
    model = gk.compile(args.model, skip_padding=True)
    if not ray.is_initialized():
        ray.init()
    share = (ray.cluster_resources()["CPU"] - 1) // args.actors  # With none left for reading, nothing would start.
    embedded = ray.data.read_text(str(args.corpus.resolve()), encoding="utf-8-sig").map_batches(
        Embedder,
        fn_constructor_args=[ray.put(model), tokenizer],
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.cpus or share,
        batch_size=args.batch_size,
    )
    embedded.write_parquet(str(args.output.resolve()))
    print(f"wrote the embeddings to {args.output}")


if __name__ == "__main__":
    try:
        main()
    except (gk.GraphkilnError, OSError) as error:
        sys.exit(str(error))
