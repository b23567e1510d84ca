"""Small modules that any other part may use, and that use none of those."""
