"""DataFrame rows on their way from Spark to tensors."""
