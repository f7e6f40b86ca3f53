import pytest

from baracuda_triton.planner import forget_plans, user_tables


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The tables' folder of a process that has read none yet."""
    monkeypatch.setenv(user_tables.FOLDER_VARIABLE, str(tmp_path / "tables"))
    monkeypatch.setattr(user_tables, "_in_use", {})
    forget_plans()
    yield tmp_path / "tables"
    forget_plans()
