"""What happens to a gradient between backward and `step`: the recipe's `gradients`."""
