"""Plots, drawn with matplotlib. Only the forms that show them import this package."""
