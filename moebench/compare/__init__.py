"""From results to rows, verdicts and findings, as pure functions. docs/method.md explains the method."""
