"""Pages of KV cache, and the prefix index above them."""
