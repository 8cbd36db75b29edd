from tests.support.running import live  # noqa: F401
