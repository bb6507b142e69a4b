"""From a recipe to a run: the only package that knows the order of the steps."""
