"""Readers for other tools' files: hostfiles, AutoDist specs, and cluster configs to import."""
