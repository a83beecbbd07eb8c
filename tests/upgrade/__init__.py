"""Today's code, on stacks and jobs that the released code made.

These tests use only commands and what they print, so that modules and stored formats can change
under them. When one fails, a user's upgrade would: mend the product, and leave the test alone.
"""
