"""Which modules travel with a user's function."""

from types import SimpleNamespace

from orchestrator.job import code


def test_a_library_from_another_environments_folder_is_not_the_users_own(tmp_path):
    assert code._is_own_source(SimpleNamespace(__file__=str(tmp_path / "project/stages.py")))
    assert not code._is_own_source(SimpleNamespace(__file__=str(tmp_path / "lib/site-packages/library.py")))
