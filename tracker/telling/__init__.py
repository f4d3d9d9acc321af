"""Tells people what the core has noticed: one wording of each notice, and the places where it goes."""
