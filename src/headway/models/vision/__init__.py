"""Vision towers, and how a checkpoint finds its own."""

from headway.models.vision import gemma3, gemma4, idefics3, qwen3_5

TOWERS = [module.TOWER for module in (idefics3, qwen3_5, gemma3, gemma4)]
