"""The engines that run a transformers model through PyTorch. Each compiles in its first run."""

from functools import partial

OURS, OURS_FROZEN = "torch_graphkiln", "torch_graphkiln_frozen"


def engine(folder, threads, **options):
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(folder).eval()
    compiled = torch.compile(model, **options) if options else model

    def run(feeds):
        with torch.inference_mode():
            return compiled(**{name: torch.from_numpy(array) for name, array in feeds.items()})

    return run, lambda outputs: outputs[0].numpy()


def frozen(folder, threads):
    """Inductor with the weights as constants, which it then packs for MKL."""
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return engine(folder, threads, backend="inductor")


ENGINES = {
    OURS: partial(engine, backend="graphkiln"),
    OURS_FROZEN: partial(engine, backend="graphkiln", options={"freeze": True}),
    "eager": engine,
    "inductor": partial(engine, backend="inductor"),
    "inductor_frozen": frozen,
}
