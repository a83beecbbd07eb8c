"""Everything that speaks SSH."""

import warnings

# asyncssh names ciphers that cryptography has deprecated, which users can do nothing about.
warnings.filterwarnings("ignore", module=r"asyncssh(\.|$)")
