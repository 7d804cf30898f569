"""Helps to choose a recipe: fair comparisons, and a learning-rate range test."""
