"""What a call means: the table of collectives, checking arguments, agreeing, results and plans."""
