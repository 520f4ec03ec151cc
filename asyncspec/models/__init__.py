"""A model's files: its config, its tokenizer and its weights."""
