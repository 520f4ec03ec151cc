"""What a client has been given so far, so that another replica can take over without a seam."""

from msgspec.structs import replace

from asyncspec.events import Event, Source, Speculation
from asyncspec.request import Request


class Transcript:
    def __init__(self, request: Request) -> None:
        choices = range(request.params.n)
        self._request = request
        self._tokens = [list(tokens) for tokens in request.committed] or [[] for _ in choices]
        self._started: set[int] = set()
        self._finished: set[int] = set()
        self._earlier = [Speculation() for _ in choices]  # on replicas that were lost
        self._current = [Speculation() for _ in choices]

    def continuation(self, seed: int) -> Request:
        """The request for the next replica, whose events are recorded from here on."""
        for earlier, current in zip(self._earlier, self._current, strict=True):
            earlier.add(current)
        self._current = [Speculation() for _ in self._current]
        return replace(self._request, params=replace(self._request.params, seed=seed), committed=self._tokens)

    def record(self, event: Event) -> Event | None:
        """The event as the client should see it. A new replica repeats finishes and the prompt's logprobs."""
        index = event.index
        if index in self._finished:
            return None
        if index in self._started and event.prompt_logprobs is not None:
            event = replace(event, prompt_logprobs=None)
        self._started.add(index)
        self._tokens[index] += event.tokens
        if event.finish:
            self._finished.add(index)
            event.finish.speculation.add(self._earlier[index])
        else:
            self._count(event)
        return event

    def _count(self, event: Event) -> None:
        """A replica's own counts come with the finish, so they die with it. Events lack only the rejected sources."""
        accepted = event.sources[:-1]  # the last token is the model's own
        likeliest: Source = "prediction" if self._request.prediction else "suffix"
        source = accepted[-1] if accepted and accepted[-1] != "forced" else likeliest
        if drafted := accepted + [source] * event.rejected:
            self._current[event.index].record(drafted, len(accepted))
