"""Several methods and seeds on one scenario, from a recipe to a report."""
