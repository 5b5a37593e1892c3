"""Filters, excluded texts and duplicates: what is taken out of the training split."""
