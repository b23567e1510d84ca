"""Speed and memory beside the alternatives: `./dev benchmark`."""
