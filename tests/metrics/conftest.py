import pytest


@pytest.fixture
def without_java(tmp_path, monkeypatch):
    """An empty folder as the whole PATH. A test may put a `java` of its own there."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    return folder
