"""The two commands: their flags, and the loop over prompts."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from asyncspec.types.errors import StartupError
from gateway.commands.arguments import Parser
from gateway.commands.client import terminal
from gateway.commands.client.remote import Remote, RemoteError
from gateway.commands.spelling import add_flag, positive
from gateway.settings import KEY_VARIABLES, key_in

_URL = "http://localhost:8000/v1"
_KEY_VARIABLES = (*KEY_VARIABLES, "OPENAI_API_KEY")

Send = Callable[[str, dict[str, Any]], str]  # shows the reply to a route and a body, and returns it


def chat(arguments: list[str]) -> None:
    parser = _parser("chat", "Chats with a running server. Each line is a turn of one conversation.")
    add_flag(parser, "--system-prompt", type=_text, metavar="TEXT", help="the conversation's first message")
    given = parser.parse_args(arguments)
    history = [{"role": "system", "content": given.system_prompt}] if given.system_prompt is not None else []

    def turn(prompt: str, send: Send) -> None:
        """One that fails or is stopped stays out of the history."""
        question = {"role": "user", "content": prompt}
        answer = send("chat/completions", {"messages": [*history, question]})
        history.extend([question, {"role": "assistant", "content": answer}])

    _talk(given, turn)


def complete(arguments: list[str]) -> None:
    given = _parser("complete", "Has a running server continue each line.").parse_args(arguments)
    _talk(given, lambda prompt, send: send("completions", {"prompt": prompt}))


def _parser(name: str, description: str) -> Parser:
    parser = Parser(prog=f"asyncspec {name}", description=description, allow_abbrev=False)
    keys = ", ".join(f"${variable}" for variable in _KEY_VARIABLES)
    add_flag(parser, "--url", default=_URL, help=f"of the server's API (default: {_URL})")
    add_flag(
        parser, "--model", "--model-name", dest="model_name", type=_text, metavar="NAME", help="(default: first listed)"
    )
    add_flag(parser, "--api-key", metavar="KEY", help=f"(default: the first of {keys})")
    add_flag(parser, "-q", "--quick", type=_text, metavar="TEXT", help="send only this; - is all of standard input")
    add_flag(parser, "--max-tokens", type=positive, metavar="N", help="of each reply (default: the server's)")
    add_flag(parser, "--stats", action="store_true", help="after each reply, its wait and its speed")
    return parser


def _text(argument: str) -> str:
    """Python keeps an argument's stray bytes as surrogates, which JSON cannot carry."""
    return os.fsencode(argument).decode(errors="replace")


def _talk(given: argparse.Namespace, turn: Callable[[str, Send], object]) -> None:
    remote = Remote(given.url, given.api_key or key_in(os.environ, _KEY_VARIABLES))
    terminal.set_up()

    def send(route: str, body: dict[str, Any]) -> str:
        limit = {"max_tokens": given.max_tokens} if given.max_tokens else {}
        with closing(remote.stream(route, {"model": model, **limit, **body})) as chunks:
            return terminal.show(chunks, stats=given.stats)

    try:
        model = given.model_name or remote.first_model()
        if given.quick is not None:
            turn(sys.stdin.read() if given.quick == "-" else given.quick, send)
        elif not sys.stdin.isatty():
            for prompt in _prompts(sys.stdin):
                turn(prompt, send)
        else:
            terminal.say(f"Talking to {model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
            for prompt in _prompts(terminal.typed_lines()):
                try:
                    turn(prompt, send)
                except RemoteError as error:
                    terminal.say(str(error))
                except KeyboardInterrupt:
                    terminal.say("")
    except RemoteError as error:
        raise StartupError(terminal.harmless(str(error))) from None
    except BrokenPipeError:  # as after `| head`; Python would fail once more as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _prompts(lines: Iterable[str]) -> Iterable[str]:
    return (line.rstrip("\r\n") for line in lines if line.strip())
