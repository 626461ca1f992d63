"""`gk.LanguageModel`: a compiled language model, its tokenizer, and the first of its sequences."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, cast

import numpy as np

from graphkiln.base.errors import GraphkilnError, needs_memory
from graphkiln.compiling import model_of
from graphkiln.engine.opening import open_source
from graphkiln.engine.recipe import make_recipe
from graphkiln.engine.sources import MAX_CONTEXT, Wishes
from graphkiln.ir.plan.options import Options
from graphkiln.llm.batcher import Batcher
from graphkiln.llm.kv_cache import KvCache
from graphkiln.llm.sequence import Sequence
from graphkiln.llm.vocabulary import Prompt, Vocabulary, template_variables
from graphkiln.model import Model

_MAX_SEQUENCES = 1024


class LanguageModel(Sequence):
    """A GGUF file or a checkpoint, with a KV cache for `sequences` of `context` tokens each. It is itself the first."""

    @needs_memory("open the language model")
    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str | None = "cpu",
        threads: int | None = None,
        context: int | None = None,
        sequences: int | None = None,
        kv: str | None = None,
        quantize: str | None = None,
    ) -> None:
        """By default there is one sequence, with the model's own context. A `.kiln` has its own values.

        `quantize="q8_0"` stores the weights that are floats in 8 bits. With quantized weights, `kv` is float16 by
        default, and otherwise float32.
        """
        context = _checked("context", context, MAX_CONTEXT)
        sequences = _checked("sequences", sequences, _MAX_SEQUENCES)
        if kv is not None and (not isinstance(kv, str) or kv not in ("float32", "float16")):
            raise GraphkilnError(f"kv must be 'float32' or 'float16', not {kv!r:.60}")
        if not isinstance(path, str | os.PathLike):
            raise GraphkilnError(
                f"a language model needs a .gguf path, a folder or an hf:// address, not a {type(path).__name__}"
            )
        options = Options(device, quantize=quantize)
        options.settled()  # A bad one is refused before a download.
        source = open_source(path, Wishes(context, sequences, kv, quantize))
        if (language := source.language) is None:
            raise GraphkilnError(
                f"{path}: this is not a GGUF file, nor a language model's checkpoint, nor a .kiln of either"
            )
        metadata = language.tokenizer()
        model = model_of(make_recipe(source, options, threads))
        size = cast(int, model.outputs[0].shape[0])
        cache = KvCache(model, language.context, size)
        super().__init__(Batcher(cache, language.sequences), Vocabulary(size, metadata))
        self._model = cache.model

    def __reduce__(self) -> NoReturn:
        raise GraphkilnError("a LanguageModel cannot be pickled or copied; open its file again instead")

    @property
    def model(self) -> Model:
        """The compiled model, for the instruments. It takes `tokens` and the position of the first, `start`."""
        return self._model

    @property
    def context(self) -> int:
        """The most tokens in one sequence."""
        return self._batcher.cache.context

    @property
    def sequences(self) -> int:
        """How many sequences there is room for, counting the model itself."""
        return self._batcher.sequences

    @property
    def vocabulary(self) -> Vocabulary:
        """For the server."""
        return self._vocabulary

    def sequence(self) -> Sequence:
        """A new, empty sequence. Those that decode at the same time share each step."""
        self._slot.check_open()
        return Sequence(self._batcher, self._vocabulary)

    @needs_memory("read the prompt")
    def prompt_ids(self, prompt: Prompt, chat: bool = False, variables: Mapping[str, Any] | None = None) -> list[int]:
        """The tokens that `generate` would read. They may be more than fit in the context."""
        return self._vocabulary.prompt_ids(prompt, chat, template_variables(variables))

    @needs_memory("tokenize the text")
    def tokenize(self, text: str) -> list[int]:
        """Special tokens in `text` are recognised. The ids start with BOS if the model expects that."""
        return self._vocabulary.tokenizer.encode(text)

    @needs_memory("decode the tokens")
    def detokenize(self, token_ids: Iterable[int], special: bool = False) -> str:
        """Control tokens, such as BOS, are written only with `special`."""
        return "".join(self._vocabulary.tokenizer.decode(self._vocabulary.checked(token_ids), special))

    def close(self) -> None:
        """Closes every sequence, and frees the weights, the code and the KV cache."""
        self._batcher.close()


def _checked(name: str, value: int | None, most: int) -> int | None:
    if value is not None and (not isinstance(value, int | np.integer) or not 0 < value <= most):
        raise GraphkilnError(f"{name} must be a whole number from 1 to {most}, not {value!r:.60}")
    return value and int(value)
