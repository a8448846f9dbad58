"""The kinds of result, the judge, and the preflight that tells the judge what it faces."""
