from tests.mislabel.conftest import exgrad, table  # noqa: F401
