"""The one path from a conversation to an engine request, and to the parser for its reply."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.formats import LLAMA_JSON, TemplateAdapter
from asyncspec.chat.messages import NamedTool, choose_tools, text_of
from asyncspec.chat.parser import THINK_CLOSING, THINK_OPENING, ReplyParser
from asyncspec.chat.template import load_templates
from asyncspec.models.files import ModelFiles
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import RequestError
from asyncspec.types.request import Request, SamplingParams


class ChatPrompt(Struct, frozen=True):
    text: str
    request: Request  # its constraint covers tool calls and reasoning too
    reasoning: bool  # the reply begins with reasoning

    def parser(self) -> ReplyParser:
        """A new one, for one choice."""
        return ReplyParser(self.request.params.structured_outputs, reasoning=self.reasoning)


class Chat:
    """A model's way of conversing. It never changes, so `prepare` may run on any thread."""

    def __init__(self, files: ModelFiles, chat_template: str | None = None, *, parse_reasoning: bool = False) -> None:
        self.tokenizer = files.tokenizer
        self._parse_reasoning = parse_reasoning
        templates = load_templates(files.checkpoint, files.tokenizer, chat_template)
        self._adapters = {name: TemplateAdapter(template) for name, template in templates.items()}

    def prepare(self, conversation: Conversation) -> ChatPrompt:
        """Raises RequestError."""
        options, params = conversation.options, conversation.params
        _check(conversation)
        functions, required = choose_tools(options.tools or [], options.tool_choice or "auto")
        adapter = self._adapter(with_tools=bool(functions))
        if functions:
            parallel = options.parallel_tool_calls is not False and not isinstance(options.tool_choice, NamedTool)
            calls = ToolCalls([function.for_guide() for function in functions], adapter.call_format, required, parallel)
            params = self._with_calls(params, calls)

        messages = [message.for_template() for message in conversation.messages]
        messages, tools = adapter.translate(messages, functions, must_call=required)
        variables = _template_variables(options)
        if options.continue_final_message:
            text = adapter.template.render_open(messages, tools, variables)
            begun = text_of(conversation.messages[-1].content)
            will_reason = begun.rfind(THINK_OPENING) > begun.rfind(THINK_CLOSING)
        else:
            prompting = options.add_generation_prompt is not False
            text = adapter.template.render(messages, tools, variables, add_generation_prompt=prompting)
            will_reason = _invites_reasoning(text, variables)

        if reasoning := self._parse_reasoning and will_reason:
            params = self._with_reasoning(params)
        if params.structured_outputs and conversation.guide_options:
            params = replace(params, structured_outputs=conversation.guide_options.apply(params.structured_outputs))
        prediction = self.tokenizer.encode(conversation.prediction) if conversation.prediction else []
        request = Request(self.tokenizer.encode(text), params, prediction, conversation.cache_salt)
        return ChatPrompt(text, request, reasoning)

    def _adapter(self, *, with_tools: bool) -> TemplateAdapter:
        name = "tool_use" if with_tools and "tool_use" in self._adapters else "default"
        if name not in self._adapters:
            raise RequestError(
                "This model has no chat template: give one with --chat-template (chat_template= in Python), "
                "or send a plain prompt.",
                "messages",
            )
        return self._adapters[name]

    def _with_calls(self, params: SamplingParams, calls: ToolCalls) -> SamplingParams:
        """Keeps special tokens: the parser must read the very text that the guide reads."""
        answer = params.structured_outputs
        constraint = replace(answer, calls=calls) if answer else Constraint(calls=calls)
        # Llama 3 may put this tag before a call, where it would hide the call's start from the guide.
        if calls.call_format == LLAMA_JSON and (tag := self._token("<|python_tag|>")) is not None:
            params = replace(params, logit_bias=(params.logit_bias or {}) | {tag: -100})
        return replace(params, structured_outputs=constraint, skip_special_tokens=False)

    def _with_reasoning(self, params: SamplingParams) -> SamplingParams:
        if answer := params.structured_outputs:
            return replace(params, structured_outputs=replace(answer, after=THINK_CLOSING), skip_special_tokens=False)
        if self._token(THINK_CLOSING) in self.tokenizer.special_ids:
            return replace(params, skip_special_tokens=False)
        return params

    def _token(self, text: str) -> int | None:
        token: int | None = self.tokenizer.backend.token_to_id(text)
        return token


def _check(conversation: Conversation) -> None:
    if not conversation.messages:
        raise RequestError("There must be at least one message.", "messages")
    if conversation.options.continue_final_message and conversation.options.add_generation_prompt:
        raise RequestError("Set continue_final_message or add_generation_prompt, not both.", "add_generation_prompt")


def _template_variables(options: ChatOptions) -> dict[str, Any]:
    effort = options.reasoning_effort
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return variables | (options.chat_template_kwargs or {})


def _invites_reasoning(prompt: str, variables: Mapping[str, Any]) -> bool:
    """A template may open the reasoning itself, or switch it off by closing it."""
    end = prompt.rstrip()
    switched_off = end.endswith(THINK_CLOSING) or variables.get("enable_thinking") is False
    return end.endswith(THINK_OPENING) or not switched_off
