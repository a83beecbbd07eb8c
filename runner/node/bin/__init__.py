"""The programs that SSH and launchers start by path. None imports the rest of this package."""
