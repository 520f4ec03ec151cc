"""JSON schemas for tests: a plain object, and random ones that some value satisfies."""

SCALARS = [
    {"type": "string"},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
    {"type": "string", "pattern": "ab"},
    {"type": "string", "format": "date"},
    {"type": "integer"},
    {"type": "integer", "minimum": -5, "maximum": 120, "multipleOf": 5},
    {"type": "number", "minimum": 0.5, "maximum": 9},
    {"type": ["boolean", "null"]},
    {"enum": ["red", "redder", "é🦊", 3, None]},
    {"const": {"k": [1, 'a"b']}},
    {"type": "number", "exclusiveMinimum": 0},
    {"type": "array", "uniqueItems": True, "minItems": 2, "items": {"enum": ["red", "redder", 3]}},
    {"type": "array", "uniqueItems": True, "minItems": 3, "items": {"type": "string", "maxLength": 1}},
    {"type": "object", "minProperties": 2, "additionalProperties": {"type": "boolean"}},
    {},
]
KEYS = ["a", "name", "names", "größe", 'q"', "語"]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def random_schema(choose, depth=2):
    kind = choose.choice(["object", "object", "array", "anyOf", "scalar"]) if depth else "scalar"
    if kind == "object":
        properties = {key: random_schema(choose, depth - 1) for key in choose.sample(KEYS, choose.randint(1, 3))}
        required = [key for key in properties if choose.random() < 0.6]
        return {"type": "object", "properties": properties, "required": required}
    if kind == "array":
        sizes = choose.choice([{}, {"minItems": 2}, {"minItems": 1, "maxItems": 3}, {"uniqueItems": True}])
        return {"type": "array", "items": random_schema(choose, depth - 1), **sizes}
    if kind == "anyOf":
        return {"anyOf": [random_schema(choose, depth - 1) for _ in range(2)]}
    return choose.choice(SCALARS)
