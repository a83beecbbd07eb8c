"""The command line, which parses arguments, calls the library and prints the results.

Commands reach the library through the lazy `runner.X`, or import it when they run, so that
`--help` stays fast.
"""
