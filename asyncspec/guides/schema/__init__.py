"""JSON Schema: `prepare` makes one that a guide can enforce, and `Validator` checks a reply against the original."""

from asyncspec.guides.schema.preparation import Prepared, prepare
from asyncspec.guides.schema.validator import Validator

__all__ = ["Prepared", "Validator", "prepare"]
