"""A prepared schema as Lark rules for JSON text, and as a regex for Outlines.

llguidance's own `%json` fixes the order of optional keys, and refuses common spellings of numbers and strings.
"""
