"""Command-line parsing, exit codes, and the launch of distributed training."""
