"""From picked tokens to a reply: noise, text, stop rules and the commit function."""
