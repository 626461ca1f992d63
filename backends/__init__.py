"""Back ends: each turns a Kernel into source, and source into a binary."""
