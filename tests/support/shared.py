"""Real data sets, which keep their own licences and so live beside the checkout."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}, which is not part of the project")
    return path
