"""Where nodes come from: a hostfile, this machine or AWS."""
