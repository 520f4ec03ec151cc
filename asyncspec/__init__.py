"""The same answer, a valid answer, and never slower."""

import importlib
from typing import TYPE_CHECKING

from asyncspec.types.constraint import Constraint
from asyncspec.types.errors import EngineError, OverloadedError, RequestError, StartupError
from asyncspec.types.request import SamplingParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncEngine",
    "CompletionOutput",
    "Constraint",
    "EngineError",
    "OverloadedError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
]

# Every module of the package runs this file first, so the names that need the engine are imported on first use.
_LAZY = {"LLM": "llm", "AsyncEngine": "async_engine", "CompletionOutput": "outputs", "RequestOutput": "outputs"}

if TYPE_CHECKING:
    from asyncspec.async_engine import AsyncEngine
    from asyncspec.llm import LLM
    from asyncspec.outputs import CompletionOutput, RequestOutput
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'asyncspec' has no attribute {name!r}")
        return getattr(importlib.import_module(f"asyncspec.{_LAZY[name]}"), name)
