from ..variables import of_threads

__all__ = ["of_threads"]
