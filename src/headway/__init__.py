"""Headway serves language models to many users at once. Only these names are public."""

from headway.assembly.llm import LLM
from headway.core.sampling import SamplingParams

__all__ = ["LLM", "SamplingParams"]
