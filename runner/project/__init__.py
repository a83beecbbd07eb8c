"""`init`: what a repository needs in order to use an installed Muster."""
