"""Finding a name that is not taken."""

from dreamtune.files.paths import first_free, numbered, plain_or_numbered


def test_the_first_free_name_passes_over_files_and_folders(tmp_path):
    (tmp_path / "a-1.png").touch()
    (tmp_path / "a-2.png").mkdir()
    assert first_free(numbered(tmp_path / "a.png")).name == "a-3.png"


def test_a_plain_name_comes_first_and_its_dots_stay_in_place(tmp_path):
    names = []
    for _ in range(3):
        path = first_free(plain_or_numbered(tmp_path / "v1.5", ".txt"))
        path.touch()
        names.append(path.name)
    assert names == ["v1.5.txt", "v1.5-2.txt", "v1.5-3.txt"]
