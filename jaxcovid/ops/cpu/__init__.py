"""What XLA's CPU compiler does slowly, rewritten. Only `ops` calls these."""
