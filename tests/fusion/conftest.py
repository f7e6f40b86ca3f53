from tests.nn.conftest import _seeded  # noqa: F401
