import pytest

from bench.config import secrets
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
    ],
)
def test_ordinary_code_holds_no_secret(line):
    assert not secrets.by_shape(line, is_code=True)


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
