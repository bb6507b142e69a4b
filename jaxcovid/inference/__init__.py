"""A finished model: its fusion, its predictions and its files."""
