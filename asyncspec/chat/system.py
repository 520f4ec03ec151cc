"""Gets every system message to the model, though a template may take only a first one, or none."""

from collections.abc import Callable

from asyncspec.chat.template import TemplateMessage
from asyncspec.types.errors import RequestError

Messages = list[TemplateMessage]


def render_with_system(messages: Messages, render: Callable[[Messages], str]) -> str:
    """Renders the messages as they are, unless the template refuses or drops one of the system's."""
    texts = [message["content"].strip() for message in messages if message["role"] == "system"]
    if not texts:
        return render(messages)
    marks = {place: f"sample rule {place}." for place, one in enumerate(messages) if one["role"] == "system"}
    marked = [one | {"content": marks[place]} if place in marks else one for place, one in enumerate(messages)]
    prompts, errors = [], []
    for arrange in list, _merged, _in_user_message:
        try:
            prompts.append(render(arrange(messages)))
            # A template may rewrite a message, so one that seems lost is tried again with plain text in its place.
            if _has_all(prompts[-1], texts) or _has_all(render(arrange(marked)), list(marks.values())):
                return prompts[-1]
        except RequestError as error:
            errors.append(error)
    if not prompts:
        raise errors[0]
    return prompts[0]


def _has_all(prompt: str, texts: list[str]) -> bool:
    return all(text in prompt for text in texts)


def _merged(messages: Messages) -> Messages:
    system = [message for message in messages if message["role"] == "system"]
    merged = system[0] | {"content": "\n\n".join(filter(None, (message["content"] for message in system)))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def _in_user_message(messages: Messages) -> Messages:
    system, *others = _merged(messages)
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": f"{system['content']}\n\n{others[0]['content']}"}, *others[1:]]
    return [system | {"role": "user"}, *others]
