"""The proxy in its modes, and the statistics behind them. Importing a mode registers it."""

from otk.proxy import exact, images, knockout, language, paper, pass_through  # noqa: F401
from otk.proxy.base import FitInputs, Proxy, get_proxy_type

__all__ = ["FitInputs", "Proxy", "get_proxy_type"]
