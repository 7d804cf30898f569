"""Shards and collectives. The algorithms never see any of this."""
