"""Typed environment variables. Each is read at every use, and a blank one counts as unset."""

from worker._common.variables import BoolVar, ExtrasVar, FloatVar, IntVar, StrVar

__all__ = ["BoolVar", "ExtrasVar", "FloatVar", "IntVar", "StrVar"]
