"""Models that read whole texts: those that embed them, and those that rank documents for a query."""
