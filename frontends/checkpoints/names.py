"""What transformers calls the files of a checkpoint."""

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE, GENERATION = "chat_template.json", "generation_config.json"

# Those that say how a language model reads and writes text.
TEXT_FILES = (
    CONFIG,
    GENERATION,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOOL_TEMPLATE,
    PROCESSOR_TEMPLATE,
)


def is_checkpoint_file(name: str) -> bool:
    return name in (*TEXT_FILES, WEIGHTS, INDEX) or ("-of-" in name and name.endswith(".safetensors"))
