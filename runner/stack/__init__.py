"""The operations on a stack: `plan`, `up`, `scale`, `extend`, `allow` and `down`."""
