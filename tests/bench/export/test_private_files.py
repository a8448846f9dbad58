from pathlib import Path

import pytest

from bench.export.private_files import has_private_name


def write(name, text="dummy"):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "name",
    [
        *("keys/id_rsa", "ID_ED25519", ".kaggle/kaggle.json", "kaggle.json", "credentials.json", "my.PEM", "a.pem.bak"),
        *(".SSH/config", ".env", "prod.Env", "Client_Secret_12.json", "hf_token.txt", "api-key", "cert.P12"),
        *("secrets/a.yaml", ".sometool/settings.json", "_netrc", "secrets.py", ".aws/weights.pt"),
    ],
)
def test_a_secret_is_known_by_its_name_or_folder_in_any_case(name):
    assert has_private_name(write(name), Path.cwd())


@pytest.mark.parametrize(
    "name",
    ["token_merging.py", "secret_key.npy", "tokenizer.json", "keys/a.pt", ".cache/a.json", ".checkpoints/a.PTH.tar"],
)
def test_code_weights_and_data_may_have_such_words_in_their_names(name):
    assert not has_private_name(write(name), Path.cwd())


@pytest.mark.parametrize(
    ("target", "secret"),
    [(".ssh/config", True), ("hub/token", True), (".tool/a.json", True), (".dvc/cache/0a1b", False), ("b.pt", False)],
)
def test_a_link_counts_as_what_it_points_to(target, secret):
    Path("between").symlink_to(write(target).relative_to(Path.cwd()))
    Path("weights.pt").symlink_to("between")
    assert has_private_name(Path("weights.pt").absolute(), Path.cwd()) == secret


def test_a_link_to_a_private_folder_is_private():
    write(".ssh/config")
    Path("settings").symlink_to(".ssh")
    assert has_private_name(Path("settings/config").absolute(), Path.cwd())


def test_a_private_folder_that_is_itself_a_link_stays_private():
    write("dotfiles/aws/config")
    Path(".aws").symlink_to("dotfiles/aws")
    Path("mine").symlink_to(".aws/config")
    assert has_private_name(Path("mine").absolute(), Path.cwd())


def test_a_project_may_lie_in_a_hidden_folder():
    file = write(".config/project/classes.txt")
    assert not has_private_name(file, file.parent)
    assert has_private_name(file, Path.cwd())
