"""`doctor`: measure every node, and judge the measurements."""
