"""The profile format and its rules, beside the built-in profiles."""
