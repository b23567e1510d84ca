"""The ops that labels cannot describe, each family with a rewrite of its own."""
