"""What a client has been given so far, so that another replica can go on with nothing lost or repeated."""

from msgspec.structs import replace

from asyncspec.types.errors import EngineError
from asyncspec.types.events import Event, Source, Speculation
from asyncspec.types.request import Request


class Transcript:
    def __init__(self, request: Request) -> None:
        self._request = request
        guess: Source = "prediction" if request.prediction else "suffix"
        self._choices = [_Choice(guess) for _ in range(request.params.n)]
        self._refused_a_repeat = False

    def continuation(self, seed: int) -> Request:
        """The request for the next replica, whose events are recorded from here on."""
        request = replace(self._request, params=replace(self._request.params, seed=seed))
        constraint = request.params.structured_outputs
        # Such a guide depends on picks that it took back, which are not among the tokens. So the reply starts again.
        if constraint and (constraint.finish_within_budget or self._refused_a_repeat):
            for choice in self._choices:
                choice.restart()
            return request
        before = request.committed or [[] for _ in self._choices]
        return replace(request, committed=[[*old, *c.resume()] for old, c in zip(before, self._choices, strict=True)])

    def record(self, event: Event) -> Event | None:
        """The event as the client should see it, if at all. Raises EngineError."""
        self._refused_a_repeat |= any(steering.cause == "repeat" for steering in event.steered)
        return self._choices[event.index].record(event)


class _Choice:
    def __init__(self, guess: Source) -> None:
        self._guess = guess  # the likeliest source of a rejected guess
        self._tokens: list[int] = []
        self._characters = 0
        self._started = self._finished = False
        self._repeat_tokens: list[int] = []  # which the replica has yet to write again
        self._repeat_characters = 0
        self._earlier = Speculation()  # on replicas that were lost
        self._current = Speculation()

    def resume(self) -> list[int]:
        self._earlier.add(self._current)
        self._current = Speculation()
        return self._tokens

    def restart(self) -> None:
        self._repeat_tokens, self._repeat_characters = self._tokens[:], self._characters

    def record(self, event: Event) -> Event | None:
        """A new replica repeats the finish and the prompt's logprobs."""
        if self._finished:
            return None
        if self._repeat_tokens:
            event = self._without_repeats(event)
        if self._started and event.prompt_logprobs is not None:
            event = replace(event, prompt_logprobs=None)
        self._started = True
        self._tokens += event.tokens
        self._characters += len(event.text)
        if event.finish:
            self._finished = True
            event.finish.speculation.add(self._earlier)
        else:
            self._count(event)
        return event

    def _without_repeats(self, event: Event) -> Event:
        tokens, characters = min(len(self._repeat_tokens), len(event.tokens)), self._repeat_characters
        if event.tokens[:tokens] != self._repeat_tokens[:tokens]:
            raise EngineError("The reply lost its replica, and the next one wrote a different beginning.")
        del self._repeat_tokens[:tokens]
        self._repeat_characters = max(0, characters - len(event.text))
        return replace(
            event,
            tokens=event.tokens[tokens:],
            text=event.text[characters:],
            sources=event.sources[tokens:],
            logprobs=event.logprobs and event.logprobs[tokens:],
        )

    def _count(self, event: Event) -> None:
        """Keeps counts of guesses in case the replica dies, since it sends its own only with the finish.

        An event does not say where its rejected guesses came from, so that is estimated.
        """
        accepted = event.sources[:-1]  # the last token is the model's own
        source = accepted[-1] if accepted and accepted[-1] != "forced" else self._guess
        if drafted := accepted + [source] * event.rejected:
            self._current.record(drafted, len(accepted))
