"""One MoE layer inside a worker: inputs, reference, check and timing. Needs only torch."""
