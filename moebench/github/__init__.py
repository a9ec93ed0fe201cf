"""Puts a report on a pull request, through the `gh` command."""
