"""Several methods and seeds on one scenario, from a TOML file to a report."""
