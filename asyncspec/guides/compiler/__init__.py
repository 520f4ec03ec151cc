"""From a constraint to a guide, and the final check of a reply."""
