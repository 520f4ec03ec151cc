"""The request and reply fields that the protocols share, as OpenAI and vLLM spell them."""
