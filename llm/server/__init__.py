"""`graphkiln serve`: OpenAI's API over a language model. It needs the `serve` extra."""
