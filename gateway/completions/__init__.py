"""`/v1/chat/completions` and `/v1/completions`, which differ only in their prompts and their choices."""
