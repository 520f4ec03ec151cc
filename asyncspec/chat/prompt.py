"""From a conversation to what the engine needs, and to the parser for its reply."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.dialect import LLAMA_JSON, Dialect
from asyncspec.chat.messages import FunctionTool, Message, NamedTool, ToolChoice, choose_tools, text_of
from asyncspec.chat.parser import THINK_CLOSING, THINK_OPENING, ReplyParser
from asyncspec.chat.template import load_templates
from asyncspec.models.checkpoint import Checkpoint
from asyncspec.models.tokenizer import Tokenizer
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import RequestError
from asyncspec.types.request import SamplingParams

ReasoningParser = Literal["think"]


class ChatPrompt(Struct, frozen=True):
    text: str
    tokens: list[int]
    params: SamplingParams  # the caller's, with tool calls and reasoning added to the constraint
    reasoning: bool  # the reply begins with reasoning

    def parser(self) -> ReplyParser:
        """A new one, for one choice."""
        return ReplyParser(self.params.structured_outputs, reasoning=self.reasoning)


class Chat:
    """A model's way of conversing. It never changes, so `prepare` may run on any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        chat_template: str | None = None,
        reasoning_parser: ReasoningParser | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._reasons = reasoning_parser is not None
        templates = load_templates(checkpoint, tokenizer, chat_template)
        self._dialects = {name: Dialect(template) for name, template in templates.items()}

    def prepare(
        self,
        messages: list[Message],
        params: SamplingParams,
        *,
        tools: list[FunctionTool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
    ) -> ChatPrompt:
        """`params.structured_outputs` is the format of the answer, if it has one. None means the default."""
        if not messages:
            raise RequestError("There must be at least one message.", "messages")
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "Set continue_final_message or add_generation_prompt, not both.", "add_generation_prompt"
            )
        functions, required = choose_tools(tools or [], tool_choice or "auto")
        dialect = self._dialect(with_tools=bool(functions))
        if functions:
            parallel = parallel_tool_calls is not False and not isinstance(tool_choice, NamedTool)
            calls = ToolCalls([function.for_guide() for function in functions], dialect.style, required, parallel)
            params = self._with_calls(params, calls)

        turns = [message.for_template() for message in messages]
        turns, shown = dialect.translate(turns, functions, must_call=required)
        variables = _effort_variables(reasoning_effort) | dict(chat_template_kwargs or {})
        if continue_final_message:
            text = dialect.template.render_open(turns, shown, variables)
            begun = text_of(messages[-1].content)
            thinks = begun.rfind(THINK_OPENING) > begun.rfind(THINK_CLOSING)
        else:
            text = dialect.template.render(
                turns, shown, variables, add_generation_prompt=add_generation_prompt is not False
            )
            thinks = _invites_reasoning(text, variables)

        reasoning = self._reasons and thinks
        return ChatPrompt(
            text, self._tokenizer.encode(text), self._with_reasoning(params) if reasoning else params, reasoning
        )

    def _dialect(self, *, with_tools: bool) -> Dialect:
        name = "tool_use" if with_tools and "tool_use" in self._dialects else "default"
        if name not in self._dialects:
            raise RequestError(
                "This model has no chat template: give one with --chat-template (chat_template= in Python), "
                "or send a plain prompt.",
                "messages",
            )
        return self._dialects[name]

    def _with_calls(self, params: SamplingParams, calls: ToolCalls) -> SamplingParams:
        """Keeps special tokens: the parser must read the very text that the guide reads."""
        answer = params.structured_outputs
        constraint = replace(answer, calls=calls) if answer else Constraint(calls=calls)
        # Llama 3 may put this tag before a call, where it would hide the call's start from the guide.
        if calls.style == LLAMA_JSON and (tag := self._token("<|python_tag|>")) is not None:
            params = replace(params, logit_bias=(params.logit_bias or {}) | {tag: -100})
        return replace(params, structured_outputs=constraint, skip_special_tokens=False)

    def _with_reasoning(self, params: SamplingParams) -> SamplingParams:
        if answer := params.structured_outputs:
            return replace(params, structured_outputs=replace(answer, after=THINK_CLOSING), skip_special_tokens=False)
        if self._token(THINK_CLOSING) in self._tokenizer.special_ids:
            return replace(params, skip_special_tokens=False)
        return params

    def _token(self, text: str) -> int | None:
        token: int | None = self._tokenizer.backend.token_to_id(text)
        return token


def _effort_variables(effort: str | None) -> dict[str, Any]:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def _invites_reasoning(prompt: str, variables: Mapping[str, Any]) -> bool:
    """A template may open the reasoning itself, or switch it off by closing it."""
    end = prompt.rstrip()
    switched_off = end.endswith(THINK_CLOSING) or variables.get("enable_thinking") is False
    return end.endswith(THINK_OPENING) or not switched_off
