"""Ids and bags, their conversion on the host, and the batches made of them."""
