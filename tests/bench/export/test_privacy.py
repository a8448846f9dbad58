from pathlib import Path

import pytest

from bench.export.privacy import may_be_secret

# In pieces, so that no scanner takes this file for a leak.
KEY = "-----BEGIN OPENSSH PRIVATE" + " KEY-----\ndummy"
TOKEN = "hf_" + "a1B" * 11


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
    assert may_be_secret(write(name), Path.cwd())


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        ("notes.txt", KEY, True),
        ("weights.pt", KEY, True),
        ("config.yaml", "depth: 3\nwandb_api_key: 0123456789abcdef", True),
        ("config.json", '{"db": "postgresql://me:hunter2@db/x"}', True),
        ("net.py", f"login({TOKEN!r})", True),
        ("net.py", "os.environ['MLFLOW_TRACKING_PASSWORD'] = 'hunter22'", True),
        ("net.py", "login(api_key=settings.key, password=os.environ['PASSWORD'])", False),
        ("config.yaml", "password: null\nurl: http://localhost:5000/a@b", False),
        *((name, "dummy", False) for name in ("token_merging.py", "secret_key.npy", "tokenizer.json", "keys/a.pt")),
        *((name, "dummy", False) for name in (".cache/net/config.json", ".checkpoints/best.PTH.tar")),
    ],
)
def test_a_file_with_a_harmless_name_is_judged_by_its_content(name, text, secret):
    assert may_be_secret(write(name, text), Path.cwd()) == secret


@pytest.mark.parametrize(
    ("target", "secret"),
    [(".ssh/config", True), ("hub/token", True), (".tool/a.json", True), (".dvc/cache/0a1b", False), ("b.pt", False)],
)
def test_a_link_counts_as_what_it_points_to(target, secret):
    Path("between").symlink_to(write(target).relative_to(Path.cwd()))
    Path("weights.pt").symlink_to("between")
    assert may_be_secret(Path("weights.pt").absolute(), Path.cwd()) == secret


def test_a_link_to_a_private_folder_is_private():
    write(".ssh/config")
    Path("settings").symlink_to(".ssh")
    assert may_be_secret(Path("settings/config").absolute(), Path.cwd())


def test_a_private_folder_that_is_itself_a_link_stays_private():
    write("dotfiles/aws/config")
    Path(".aws").symlink_to("dotfiles/aws")
    Path("mine").symlink_to(".aws/config")
    assert may_be_secret(Path("mine").absolute(), Path.cwd())


def test_a_project_may_lie_in_a_hidden_folder():
    file = write(".config/project/classes.txt")
    assert not may_be_secret(file, file.parent)
    assert may_be_secret(file, Path.cwd())
