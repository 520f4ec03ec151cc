"""A request that only fills the prefix cache."""

from msgspec.structs import replace

from asyncspec.types.request import Request


def for_warming(request: Request) -> Request:
    """The engine has to pick one token, which the job hides. The constraint stays, so that it is compiled too."""
    constraint = request.params.structured_outputs
    constraint = constraint and replace(constraint, finish_within_budget=False)
    return replace(request, params=replace(request.params, max_tokens=1, min_tokens=0, structured_outputs=constraint))
