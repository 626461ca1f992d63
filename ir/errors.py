"""The one exception type that graphkiln raises."""


class GraphkilnError(Exception):
    """Something is wrong with a model, an input or a file. The message names it and says what was found."""
