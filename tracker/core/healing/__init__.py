"""How a generation ends, and whether and how the next one forms."""
