"""The section for rows of `kind: serving`."""
