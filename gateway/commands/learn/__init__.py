"""`asyncspec learn`: has a model write replies, and keeps a table of its likeliest tokens for the drafter."""
