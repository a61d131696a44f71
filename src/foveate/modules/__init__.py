"""Any callable as a module from a batch to logits."""
