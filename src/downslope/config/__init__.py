"""Recipes: reading them, checking them, and routing parameters by them."""
