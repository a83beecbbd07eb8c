"""Reaching nodes over SSH: connections, commands, copies and the agent's channel."""

import warnings

# asyncssh names ciphers that cryptography has deprecated, which users can do nothing about.
warnings.filterwarnings("ignore", module=r"asyncssh(\.|$)")
