"""What a GGUF file leaves its reader to know: how each pre-tokenizer splits text, and which tokens end one."""

from collections.abc import Mapping
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces of the one before.
    whole_words: bool = False  # A piece that is in the vocabulary is one token, whatever the merges say.
    bos: bool = False  # Unless the file says.
    composed: bool = False  # Text is put in Unicode's form NFC first.


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes along one space or sign from before it.
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _cased(digits: int, ending: str = "") -> str:
    """A capital after a small letter starts a new word."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# Each under all the names that `tokenizer.ggml.pre` gives it.
_ROWS = {
    "gpt-2 phi-2 mpt olmo jais gigachat mellum trillion exaone4 a.x-4.0 granite-docling": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": PreTokenizer((_gpt4(3),), whole_words=True, bos=True),
    "dbrx smaug-bpe": PreTokenizer((_gpt4(3),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_gpt4(1),), composed=True),
    "stablelm2 megrez hunyuan kormo grok-2 solar-open": PreTokenizer((_gpt4(1),)),
    "qwen35": PreTokenizer((_gpt4(1, r"\p{L}\p{M}"),), composed=True),
    "tekken pixtral": PreTokenizer((_cased(1),), whole_words=True, bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_cased(3, f"(?i:{_ENDINGS})?"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: row for names, row in _ROWS.items() for name in names.split()}

# Many files name only one of the tokens that end a turn or a text, so llama.cpp also knows them by their spelling.
_ENDS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# Beside all the tokens of one of these sets, the spelling means something else.
_ENDS_UNLESS = {
    "<|end|>": ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"}),
    "</s>": ({"<|tool_response>"},),
}
# The roles whose token ends a text, with the spellings to look for if the file gives no id.
ENDING_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def ending_ids(vocabulary: Mapping[str, int], roles: Mapping[str, int]) -> set[int]:
    """The tokens that generation stops at. `roles` has the ids that the file's metadata gives."""
    spellings = [end for end in _ENDS if not any(vocabulary.keys() >= others for others in _ENDS_UNLESS.get(end, ()))]
    spellings += [spelling for role, usual in ENDING_ROLES.items() if role not in roles for spelling in usual]
    given = {id for role, id in roles.items() if role in ENDING_ROLES}
    return given | {vocabulary[spelling] for spelling in spellings if spelling in vocabulary}
