"""The exceptions that graphkiln raises."""


class GraphkilnError(Exception):
    """Something is wrong with a model, an input or a file. The message names it and says what was found."""


class ScopeTakenError(GraphkilnError):
    """A model has one scope at a time."""
