"""The training loop shared by all methods: stages, batches, checkpoints and summaries."""
