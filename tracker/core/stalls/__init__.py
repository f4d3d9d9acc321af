"""Whether ranks wait in vain, and for whom."""
