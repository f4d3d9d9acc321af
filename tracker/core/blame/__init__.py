"""From a generation's failures to the one that caused the others."""
