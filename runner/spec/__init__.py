"""A cluster's hardware: its devices, and the links between them."""
