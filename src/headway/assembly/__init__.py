"""From options to a running engine with its tokenizer."""
