"""The one path from a conversation to an engine request, and to the parser for its reply."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncspec.chat.adapter import TemplateAdapter
from asyncspec.chat.conversation import ChatOptions, Conversation
from asyncspec.chat.formats.known import BY_NAME
from asyncspec.chat.formats.reasoning import THINK, markers_named
from asyncspec.chat.messages import NamedTool, choose_tools, text_of
from asyncspec.chat.parser import ReplyParser
from asyncspec.chat.template import check_variables, load_templates
from asyncspec.models.files import ModelFiles
from asyncspec.types.constraint import Constraint, ToolCalls
from asyncspec.types.errors import RequestError
from asyncspec.types.format import Framing, Markers
from asyncspec.types.request import Request, SamplingParams


class ChatPrompt(Struct, frozen=True):
    text: str
    request: Request  # its constraint covers tool calls and reasoning too
    framing: Framing

    def parser(self) -> ReplyParser:
        """A new one, for one choice."""
        return ReplyParser(self.request.params.structured_outputs, self.framing)


class Chat:
    """A model's way of conversing. It never changes, so `prepare` may run on any thread."""

    def __init__(
        self,
        files: ModelFiles,
        chat_template: str | None = None,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
        template_variables: dict[str, Any] | None = None,
    ) -> None:
        """Raises StartupError."""
        self.tokenizer = tokenizer = files.tokenizer
        self._variables = check_variables(template_variables or {})
        self._format_name = tool_call_parser
        stops = [tokenizer.decode([token]) for token in tokenizer.eos_ids]
        self._adapters = {
            name: TemplateAdapter(template, stops, tool_call_parser, tokenizer.config.get("response_template"))
            for name, template in load_templates(files, chat_template).items()
        }
        self.for_tools = self._adapters.get("tool_use") or self._adapters.get("default")
        self._own_markers = own = self.for_tools.markers if self.for_tools else None
        # A reply that is written on channels is unusable as it stands.
        self._parser_name = reasoning_parser or ("auto" if own and own.joiner else "none")
        self._markers = None if self._parser_name == "none" else markers_named(self._parser_name, own)

    @property
    def summary(self) -> dict[str, str]:
        """For a person who starts a server."""
        rows = {}
        if self.for_tools:
            calls = self.for_tools.calls
            rows["Tools"] = f"{calls.name}, from {calls.origin}" if calls.origin else calls.name
        if self._markers:
            rows["Reasoning"] = f"between {self._markers.opening} and {self._markers.closing}"
        elif self._own_markers:
            rows["Reasoning"] = "left in the content; --reasoning-parser auto separates it"
        return rows

    @property
    def warnings(self) -> list[str]:
        """About requests with tools."""
        warnings = [self.for_tools.warning] if self.for_tools and self.for_tools.warning else []
        if self._format_name and self._format_name not in BY_NAME:
            warnings.append(f"There is no format named {self._format_name!r}, so the chat template decides.")
        return warnings

    def prepare(self, conversation: Conversation) -> ChatPrompt:
        """Raises RequestError."""
        options, params = conversation.options, conversation.params
        _check(conversation)
        functions, required = choose_tools(options.tools or [], options.tool_choice or "auto")
        adapter = self._adapter(with_tools=bool(functions))
        parallel = options.parallel_tool_calls is not False and not isinstance(options.tool_choice, NamedTool)
        tools = [function.for_guide() for function in functions]
        calls = ToolCalls(tools, adapter.calls.formats, required, parallel) if tools else None

        if options.documents and not adapter.reads("documents"):
            raise RequestError("The chat template does not read documents; put them in a message.", "documents")
        variables = self._variables | _template_variables(options)
        text = adapter.render(
            [message.for_template() for message in conversation.messages],
            [function.for_template() for function in functions],
            variables,
            answer=params.structured_outputs,
            must_call=required,
            verbosity=options.verbosity,
            prompting=options.add_generation_prompt is not False,
            continuing=bool(options.continue_final_message),
        )
        if self._markers:
            has_switch = adapter.habits.prompt_without_reasoning.endswith(self._markers.closing)
            switched_off = variables.get("enable_thinking") is False and not has_switch
            reasoning = self._reasoning(self._markers, conversation, text, switched_off=switched_off)
            budget = options.thinking_token_budget if reasoning != "none" else None
            # A model that always saw the marker on a line of its own may not know it in the middle of one.
            own_line = adapter.habits.prompt_without_reasoning.endswith(f"\n{self._markers.closing}")
            framing = Framing(self._markers, reasoning, None if budget == -1 else budget, own_line)
        elif options.thinking_token_budget not in (None, -1):
            raise RequestError("thinking_token_budget needs --reasoning-parser.", "thinking_token_budget")
        else:
            # Calls make special tokens show, and so also those around an answer, which are otherwise skipped.
            own = self._own_markers or Markers()
            framing = Framing(own if calls and own.answer.startswith("<|") and not own.joiner else Markers())

        params = self._guided(params, calls, framing)
        if (guide := params.structured_outputs) and (guide.calls or guide.has_rule) and conversation.guide_options:
            params = replace(params, structured_outputs=conversation.guide_options.apply(guide))
        prediction = self.tokenizer.encode(conversation.prediction) if conversation.prediction else []
        text = text[conversation.kept_text or slice(None)]
        tokens = self.tokenizer.encode(text, add_special_tokens=bool(options.add_special_tokens))
        request = Request(tokens, params, prediction, conversation.cache_salt)
        return ChatPrompt(text, request, framing)

    def _adapter(self, *, with_tools: bool) -> TemplateAdapter:
        if adapter := self.for_tools if with_tools else self._adapters.get("default"):
            return adapter
        raise RequestError(
            "This model has no chat template: give one with --chat-template (chat_template= in Python), "
            "or send a plain prompt.",
            "messages",
        )

    def _reasoning(
        self, markers: Markers, conversation: Conversation, prompt: str, *, switched_off: bool
    ) -> Literal["none", "optional", "begun"]:
        """A template may open the reasoning itself, or switch it off by closing it."""
        if conversation.options.continue_final_message:
            begun = text_of(conversation.messages[-1].content)
            return "begun" if begun.rfind(markers.opening) > begun.rfind(markers.closing) else "none"
        end = prompt.rstrip()
        if end.endswith(markers.opening):
            return "begun"
        if end.endswith(markers.closing) and not markers.joiner:
            return "none"
        is_unforeseen = markers == THINK and self._parser_name != "auto" and not self._own_markers
        if self._parser_name == "think" or is_unforeseen:  # the opening is taken for granted
            return "none" if switched_off else "begun"
        return "optional"

    def _guided(self, params: SamplingParams, calls: ToolCalls | None, framing: Framing) -> SamplingParams:
        """Keeps special tokens where there are markers: the parser must read the very text that the guide reads."""
        answer, markers = params.structured_outputs, framing.markers
        has_markers = framing.reasoning != "none" or bool(markers.silent)
        if not (calls or has_markers):
            return params
        constraint = replace(answer or Constraint(framing=framing), calls=calls, framing=framing)
        if framing.reasoning != "none":
            constraint = replace(constraint, after=None)
        if answer or calls or framing.budget is not None:
            return replace(params, structured_outputs=constraint, skip_special_tokens=False)
        return (
            replace(params, skip_special_tokens=False) if self.tokenizer.specials_in(constraint.marker_text) else params
        )


def _check(conversation: Conversation) -> None:
    if not conversation.messages:
        raise RequestError("There must be at least one message.", "messages")
    if conversation.options.continue_final_message and conversation.options.add_generation_prompt:
        raise RequestError("Set continue_final_message or add_generation_prompt, not both.", "add_generation_prompt")
    if (conversation.options.thinking_token_budget or 0) < -1:
        raise RequestError("thinking_token_budget must be at least 0, or -1 for no limit.", "thinking_token_budget")


def _template_variables(options: ChatOptions) -> dict[str, Any]:
    effort = options.reasoning_effort
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    documents = {"documents": options.documents} if options.documents else {}
    return variables | (options.chat_template_kwargs or {}) | documents
