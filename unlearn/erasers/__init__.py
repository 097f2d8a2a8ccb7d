"""How each mode applies a request and verifies the result. Importing an eraser registers it."""

from otk.unlearn.erasers import exact, images, knockout, language, paper, pass_through  # noqa: F401
from otk.unlearn.erasers.base import ErasedData, Eraser, get_eraser

__all__ = ["ErasedData", "Eraser", "get_eraser"]
