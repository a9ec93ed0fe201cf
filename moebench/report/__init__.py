"""Tables, plots and pages. Every output is drawn from one `Document`."""
