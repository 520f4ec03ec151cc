"""The final check of a value, against the schema as the user wrote it."""

from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from asyncspec.constraint import Schema
from asyncspec.errors import GuideError


class Validator:
    def __init__(self, schema: Schema) -> None:
        draft = validators.validator_for(schema, default=Draft202012Validator)
        self._validator = draft(schema, registry=Registry())

    def check(self, value: Any) -> None:
        for error in self._validator.iter_errors(value):
            raise GuideError(f"The reply breaks its schema at {error.json_path}: {error.message}.")
