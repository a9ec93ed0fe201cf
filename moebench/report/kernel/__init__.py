"""The section for rows of `kind: kernel`."""
