"""`/v1/chat/completions` and `/v1/completions`, and the tokenizer's routes, which take the same prompts."""
