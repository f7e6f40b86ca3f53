"""The names that every layer shares: kinds of element, errors, preferences."""
