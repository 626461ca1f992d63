"""The things that can be compiled. Each has a digest that is cheap to take, and a graph that is made only on a miss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graphkiln.base.errors import GraphkilnError
from graphkiln.base.reading import Folder
from graphkiln.ir.plan import Program
from graphkiln.ir.plan.options import Options
from graphkiln.ir.plan.target import Target
from graphkiln.ir.plan.tuning import Tuning
from graphkiln.ir.signature import Unshared

if TYPE_CHECKING:
    from graphkiln.ir.graph import Graph

Outputs = Sequence[str] | None
MAX_CONTEXT = 1 << 24  # RoPE counts positions in float32.
SUFFIX = ".kiln"  # Only the name makes a model file one, so that an .onnx never turns out to hold native code.


@dataclass(frozen=True)
class Imported:
    graph: "Graph"
    digest: str  # Of what was really read: a file may have changed since it was first hashed.
    dependencies: dict[str, str] = field(default_factory=dict)  # The digests of external data files.


@dataclass(frozen=True)
class Language:
    """What a language model has besides its graph."""

    tokenizer: Callable[[], bytes]  # A GGUF file's `tokenizer.*` keys and its sampling defaults, as JSON.
    context: int  # The KV cache holds up to this many positions,
    sequences: int = 1  # of this many sequences,
    kv: str = "float32"  # in this type.

    @property
    def cache(self) -> dict[str, Any]:
        return {"context": self.context, "sequences": self.sequences, "kv": self.kv}


@dataclass(frozen=True)
class Wishes:
    """What a user asks of a language model's KV cache. None leaves a choice to the model."""

    context: int | None = None
    sequences: int | None = None
    kv: str | None = None
    quantize: str | None = None  # The option of its compile.

    def language(self, tokenizer: Callable[[], bytes], context: int, quantized: bool) -> Language:
        """For a model with this context of its own. Quantized products round activations more than float16 does."""
        kv = self.kv or ("float16" if quantized or self.quantize else "float32")
        return Language(tokenizer, self.context or min(context, MAX_CONTEXT), self.sequences or 1, kv)


@dataclass(frozen=True)
class Saved:
    """What a `.kiln` has besides its graph."""

    name: str  # What errors call it.
    options: Options
    tunings: Mapping[str, Tuning]  # By hardware.
    cpu: Target | None  # This machine's, if the file was saved on its like. That spares asking LLVM.
    program: Callable[[str], Program | None]  # The saved one, if it has this identity.


@dataclass(frozen=True)
class ModelSource:
    digest: str
    load: Callable[[Outputs], Imported]
    folder: Folder | None = None
    language: Language | None = None
    saved: Saved | None = None
    with_unshared: "Callable[[Unshared], ModelSource] | None" = None  # If the name of a length is only a hint.
    may_change: bool = False  # Whether it is read anew, from a file or an object that is the caller's.
    with_fed: "Callable[[tuple[str, ...]], ModelSource] | None" = None  # If inputs may have defaults to override.
    metadata: Mapping[str, str] = field(default_factory=dict)  # An ONNX file's `metadata_props`.
    # A call may leave these inputs out. Each then has the shape of the first input, and is full of its value here.
    fills: Mapping[str, int] = field(default_factory=dict)

    def digest_of(self, dependency: str) -> str | None:
        try:
            return self.folder.digest_of(dependency) if self.folder else None
        except (OSError, GraphkilnError):  # The import will say why.
            return None


def select(graph: "Graph", outputs: Outputs) -> "Graph":
    return graph if outputs is None else graph.with_outputs(outputs)
