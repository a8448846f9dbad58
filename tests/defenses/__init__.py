"""Each defence beside something that shares none of its code."""
