import os

import pytest

from stoker.common.files import create_synced, replacing, target_of


def test_the_old_file_stays_until_the_new_one_is_whole_and_for_those_who_have_it_open(tmp_path):
    path = tmp_path / "data.bin"
    path.write_bytes(b"old")
    with open(path, "rb") as reader:
        with replacing(path) as draft, create_synced(draft) as file:
            file.write(b"new")
            assert path.read_bytes() == b"old"
            assert draft.name.startswith(".") and target_of(draft.name) == "data.bin"
        assert (reader.read(), path.read_bytes(), os.listdir(tmp_path)) == (b"old", b"new", ["data.bin"])
    assert target_of("data.bin") is target_of(".data.bin") is None


@pytest.mark.parametrize(
    "make", [lambda draft: None, lambda draft: draft.touch(), lambda draft: os.makedirs(draft / "a")]
)
def test_an_interruption_leaves_nothing(tmp_path, make):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out") as draft:
        make(draft)
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == []


def test_a_folder_takes_the_place_of_an_empty_one_only(tmp_path):
    (tmp_path / "out").mkdir()
    with replacing(tmp_path / "out") as draft:
        os.makedirs(draft / "first")
    with pytest.raises(OSError, match="not empty"), replacing(tmp_path / "out") as draft:
        os.makedirs(draft / "second")
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "out")) == (["out"], ["first"])


def test_a_second_link_to_the_same_file_leaves_no_draft(tmp_path):
    (tmp_path / "out").touch()
    with replacing(tmp_path / "out") as draft:
        os.link(tmp_path / "out", draft)
    assert os.listdir(tmp_path) == ["out"]


def test_writers_of_one_name_do_not_share_a_draft_and_the_last_wins(tmp_path):
    with replacing(tmp_path / "out") as last:
        last.write_text("last")
        with replacing(tmp_path / "out") as first:
            first.write_text("first")
    assert (tmp_path / "out").read_text() == "last"
