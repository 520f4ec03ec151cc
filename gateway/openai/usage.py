"""What a reply says about itself: its token counts and how speculation fared."""

from msgspec import Struct

from asyncspec.types.events import Source
from gateway.http.job import Job


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct, omit_defaults=True):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None


class SpeculationFigures(Struct):
    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    draft_acceptance_rate: float
    mean_acceptance_length: float  # tokens per step that verified a draft, the model's own included
    drafted_by_source: dict[Source, int]
    accepted_by_source: dict[Source, int]


class Metrics(Struct):
    speculative_decoding: SpeculationFigures


def running_usage(job: Job) -> Usage:
    return Usage(job.prompt_tokens, job.completion_tokens, job.prompt_tokens + job.completion_tokens)


def final_usage(job: Job) -> Usage:
    usage = running_usage(job)
    usage.prompt_tokens_details = PromptDetails(job.cached_tokens)
    usage.completion_tokens_details = prediction_details(job)
    return usage


def metrics_of(job: Job) -> Metrics:
    speculation = job.speculation()
    drafted, accepted = sum(speculation.drafted.values()), sum(speculation.accepted.values())
    figures = SpeculationFigures(
        num_spec_steps=speculation.steps,
        num_draft_tokens=drafted,
        num_accepted_draft_tokens=accepted,
        draft_acceptance_rate=accepted / max(drafted, 1),
        mean_acceptance_length=1 + accepted / max(speculation.steps, 1),
        drafted_by_source=speculation.drafted,
        accepted_by_source=speculation.accepted,
    )
    return Metrics(figures)


def prediction_details(job: Job) -> CompletionDetails:
    speculation = job.speculation()
    accepted = speculation.accepted.get("prediction", 0)
    return CompletionDetails(accepted, speculation.drafted.get("prediction", 0) - accepted)
