"""Training scripts that know nothing of Muster, and the tests that each must pass."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.acceptance")
