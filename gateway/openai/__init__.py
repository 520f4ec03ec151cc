"""The request and reply fields that OpenAI's protocols have in common."""
