"""`graphkiln serve`."""

from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec
from typing import Annotated, Literal

from typer import Argument, Option, echo

from graphkiln.base.errors import GraphkilnError
from graphkiln.cli import options
from graphkiln.cli.terminal import note, status_line
from graphkiln.engine.locations import model_name
from graphkiln.engine.opening import is_saved
from graphkiln.llm.language_model import LanguageModel

_EXTRA = ("pydantic", "starlette", "uvicorn")
_SEQUENCES = 4


def serve(
    path: Annotated[str | None, Argument(metavar="[MODEL]", help=options.LANGUAGE_MODEL_HELP)] = None,
    embeddings: Annotated[
        str | None, Option(metavar="SOURCE", help="An encoder's checkpoint, ONNX file or .kiln, for /v1/embeddings.")
    ] = None,
    reranker: Annotated[
        str | None, Option(metavar="SOURCE", help="An encoder's checkpoint, ONNX file or .kiln, for /v1/rerank.")
    ] = None,
    pooling: Annotated[
        Literal["mean", "cls", "last"] | None,
        Option(help="How tokens become an embedding. Default: as sentence-transformers' files say."),
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="GRAPHKILN_API_KEY", help="The key that clients must send.")] = None,
    sequences: Annotated[
        int | None, Option(min=1, help=f"How many requests generate at once. Default: {_SEQUENCES}.")
    ] = None,
    queue: Annotated[int, Option(min=0, help="How many more may wait. The rest get the status 429.")] = 64,
    context: options.Context = None,
    kv: options.Kv = None,
    scope: Annotated[bool, Option("--scope", help="Also serve the viewer, which shows each step's tensors.")] = False,
    quantize: options.Quantize = None,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Serve a language model, embeddings and reranking over OpenAI's API."""
    if not (path or embeddings or reranker):
        raise GraphkilnError("there is nothing to serve; pass a language model, --embeddings or --reranker")
    if pooling and not embeddings:
        raise GraphkilnError("--pooling needs --embeddings")
    if not path and (sequences or context or kv or quantize):
        raise GraphkilnError("--quantize, --sequences, --context and --kv need a language model")
    if missing := [package for package in _EXTRA if not find_spec(package)]:
        raise GraphkilnError(f"serving needs {', '.join(missing)}; run `pip install 'graphkiln[serve]'`")
    from graphkiln.llm.encoders.encoder import Embedder, Encoder, Reranker
    from graphkiln.llm.server.listening import Server

    if sequences is None and not is_saved(path):  # That has its own number.
        sequences = _SEQUENCES
    with closing(Server(host, port, api_key)) as server, ExitStack() as models:
        llm, name, served = None, "", []
        encoders: list[Encoder] = []
        with status_line("Loading the model"):
            if path:
                llm = LanguageModel(path, device, threads, context, sequences, kv, quantize)
                models.callback(llm.close)
                llm.tokenize("")  # A tokenizer that cannot be built should fail before a URL is offered.
                name = model_name(path)
                served.append(f"{name}, {llm.sequences} at a time, with a context of {llm.context}")
            if embeddings:
                encoders.append(models.enter_context(closing(Embedder(embeddings, pooling, device, threads))))
            if reranker:
                encoders.append(models.enter_context(closing(Reranker(reranker, device, threads))))
        with suppress(KeyboardInterrupt):
            echo(f"{server.url}/v1")
            if scope:
                note(f"the viewer is at {server.viewer_url}")
            note(f"serving {'; '.join([*served, *map(str, encoders)])}; Ctrl-C stops")
            server.run(llm, name, queue, scope, encoders)
