"""The words that all parts of the core share."""
