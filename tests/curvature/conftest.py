from tests.core.conftest import k  # noqa: F401
