"""`finish_within_budget`: steers a reply to a valid ending before its tokens run out."""
