from tests.functional.conftest import host, random

__all__ = ["host", "random"]
