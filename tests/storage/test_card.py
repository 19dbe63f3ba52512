"""The model card, and the writing of files."""

import errno
import os
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from continual_prompts.storage.card import in_utf8, model_card
from continual_prompts.storage.files import write_atomically
from continual_prompts.storage.folder import open_folder
from continual_prompts.storage.manifest import Measurement

MANIFEST = open_folder(Path(__file__).parents[1] / "format_1/simplecil").manifest


def card(existing=b"", folder_card=b"", **changes):
    return model_card(replace(MANIFEST, **changes), "me/model", existing, folder_card)


@pytest.mark.parametrize(
    "existing",
    [
        b"---\nlicense: mit\ntags: [birds]\n---",
        b"\xef\xbb\xbf---\r\nlicense: mit\r\ntags: birds\r\nlibrary_name:\r\n---\r\nMine.\r\n",
    ],
)
def test_our_metadata_joins_the_authors(existing):
    assert ModelCard(card(existing).decode()).data.to_dict() == {
        "license": "mit",
        "tags": ["birds", "continual-learning"],
        "library_name": "continual-prompts",
        "pipeline_tag": "image-classification",
    }


@pytest.mark.parametrize("existing", [b"Caf\xe9\n\n---\nMore", b"---\nlicense: [mit\n---\nMine", b"---\nA title\n---"])
def test_what_is_no_metadata_is_kept_to_the_byte(existing):
    assert existing in card(existing) == card(card(existing))


def test_a_header_that_lacks_nothing_is_not_rewritten():
    commented = card().replace(b"---\n", b"---\n# A comment\n", 1)
    assert card(commented) == commented


def test_comments_survive_a_header_that_is_rewritten():
    header = card(b"---\n# Ask first\nlicense: mit  # for now\n---\n").split(b"---")[1]
    assert all(part in header for part in (b"# Ask first", b"# for now", b"license: mit", b"library_name"))


def test_text_survives_the_loss_of_our_end_mark():
    assert b"Mine." in card(card().partition(b"<!-- End")[0] + b"Mine.")


def test_an_encoding_that_cannot_be_told_is_not_guessed():
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        in_utf8("Серая цапля".encode("cp1251"))


def test_pushing_a_downloaded_card_back_repeats_nothing():
    on_the_hub = card(b"Written on the Hub.", folder_card=b"Written in the folder.")
    assert card(on_the_hub, folder_card=on_the_hub) == on_the_hub


def test_the_accuracy_names_its_data_and_flags_learned_images():
    measured = Measurement(accuracy=0.9, images=40, classes=4, data="<b>[held](out)")
    assert rb"90.0%, on 40 images in 4 classes from &lt;b&gt;\[held\]\(out\)" in card(measurement=measured)
    assert b"had learned" not in card(measurement=measured)
    assert b"had learned 12 of them" in card(measurement=replace(measured, learned_images=12))


@pytest.mark.parametrize("folder", ["/home/ada/base", "C:\\Users\\ada\\base"])
def test_a_bases_folder_is_not_on_the_card(folder):
    assert b"ada" not in card(base=replace(MANIFEST.base, name=folder))


@pytest.mark.skipif(os.name != "posix", reason="only there are folders synced")
def test_a_mount_may_decline_to_sync_folders_but_a_failing_disk_is_reported(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    write_atomically(tmp_path / "file", b"saved")
    assert (tmp_path / "file").read_bytes() == b"saved"
    code = errno.EIO
    with pytest.raises(OSError, match=f"Cannot write {tmp_path}"):
        write_atomically(tmp_path / "file", b"lost")
