import re

import pytest

from bench.config import secrets
from bench.export.scanning import Scanner
from tests.dummy_secrets import SHAPED


@pytest.mark.parametrize("secret", SHAPED.values(), ids=SHAPED)
def test_a_token_is_masked_whole_in_any_sentence(secret):
    masked = secrets.masked(f"The server refused {secret} twice.")
    assert secret[-12:] not in masked
    assert masked.startswith("The server refused ")
    assert secrets.masked(masked) == masked


@pytest.mark.parametrize(
    "line",
    [
        "login(api_key=settings.key, password=os.environ['PASSWORD'])",
        "key = 'layer1.0.conv1.weight'",
        "SHA256 = '9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08'",
        "secret_key = np.load('secret_key.npy')",
        "cls_token = nn.Parameter(torch.zeros(1, 1, 768))",
        "API_KEY_VARIABLE = 'WANDB_API_KEY'",
        "url = f'https://example.org/weights?token={token}'",
        "version = '12.4.127.1'",
        "tokenizer = AutoTokenizer.from_pretrained('bert', revision='3f9a1c7e5b2d48f60a9c3e71d5b8f2046c1e9a7d')",
        "state[key] = load('weights/resnet20_3f9a1c7e5b2d48f60a9c3e71.pt')",
        "cls_token = create_model('google/vit-base-patch16-224-in21k').cls_token",
        "for field in ('password', 'username'): pass",
        "api_key: str | None = None",
    ],
)
def test_ordinary_code_holds_no_secret(line):
    assert not secrets.by_shape(line, is_code=True)


RANDOM = "Zq81LmN4vB7x" + "T2cR9wKd5HsY3uJp6EaG"
WAYS_TO_GIVE_A_PASSWORD = [
    'password: str = "{}"',
    'def connect(host, db_password: Optional[str] = "{}"): ...',
    'password: str = field(default="{}")',
    'parser.add_argument("--password", type=str, default="{}")',
    'os.getenv("DB_PASSWORD", "{}")',
    'os.environ.get("DB_PASSWORD") or "{}"',
    'os.environ.setdefault("DB_PASSWORD", "{}")',
    'PASSWORD = (\n    "{}"\n)',
    'value = os.environ.get(\n    "DB_PASSWORD",\n    "{}",\n)',
]
WAYS_TO_GIVE_A_KEY = [
    *(way.replace("PASSWORD", "KEY").replace("password", "key") for way in WAYS_TO_GIVE_A_PASSWORD),
    "# wandb login {}",
    "# The lab's token is {}.",
    'os.system("tool --token {} push")',
    'client.set_key("{}")',
    'auth = ("me", "{}")',
]


def kinds_found_in(code):
    scanner = Scanner(values=[], names=re.compile("no such name"))
    scanner.scan_text("ours.py", code, is_code=True)
    return [find.kind for find in scanner.finds.values()]


@pytest.mark.parametrize("way", WAYS_TO_GIVE_A_PASSWORD)
def test_a_password_is_found_however_code_gives_it(way):
    assert len(kinds_found_in(way.format("tr0ub4dor&3"))) == 1


@pytest.mark.parametrize("key", [RANDOM, "3f9a1c7e5b2d48f60a9c" * 2, "123e4567-e89b-12d3-a456-426614174000"])
@pytest.mark.parametrize("way", WAYS_TO_GIVE_A_KEY)
def test_a_key_is_found_however_code_gives_it(way, key):
    assert len(kinds_found_in(way.format(key))) == 1


def test_a_variable_counts_if_it_was_read_or_is_named_like_a_secret(monkeypatch, tmp_path):
    values = {"LAB_ACCESS": "correct horse", "MY_TOKEN": "abcdef", "THRESHOLD": "0.4500001", "WEIGHTS": str(tmp_path)}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    text = " ".join(values.values())
    assert secrets.masked(text, read=()) == f"correct horse $MY_TOKEN 0.4500001 {tmp_path}"
    assert secrets.masked(text, read=values) == f"$LAB_ACCESS $MY_TOKEN 0.4500001 {tmp_path}"


def test_two_keys_get_two_masks_and_the_other_parameters_stay():
    first, second = (secrets.masked(f"@password={key}@k=3") for key in ("hunter22", "hunter23"))
    assert first != second
    assert "hunter" not in first
    assert first.endswith("@k=3")
    assert secrets.masked({"password": "two words", "k": 3, "solver": "dopri5"})["solver"] == "dopri5"
    assert "words" not in secrets.masked({"password": "two words"})["password"]
