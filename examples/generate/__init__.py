"""Text from a Llama or Qwen checkpoint: `python -m examples.generate --help`."""
