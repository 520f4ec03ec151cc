"""The routes of chat completions, text completions and the tokenizer."""

from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp

from gateway.completions import tokens
from gateway.completions.chat import ChatChoice, ChatRequest, create_chat_completion
from gateway.completions.reply import Reply
from gateway.completions.text import TextChoice, TextRequest, create_completion
from gateway.http.endpoint import Endpoint
from gateway.http.service import Service


def routes(service: Service) -> list[BaseRoute]:
    posts: dict[str, ASGIApp] = {
        "/v1/chat/completions": Endpoint(service, create_chat_completion, ChatRequest, Reply[ChatChoice]),
        "/v1/completions": Endpoint(service, create_completion, TextRequest, Reply[TextChoice]),
        "/tokenize": Endpoint(service, tokens.tokenize, tokens.TokenizeRequest, tokens.Tokenized),
        "/detokenize": Endpoint(service, tokens.detokenize, tokens.DetokenizeRequest, tokens.Detokenized),
    }
    return [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
