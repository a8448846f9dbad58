"""Tokens of known shapes that open nothing. Each is joined from pieces, so that no scanner takes this for a leak."""

SHAPED = {
    "Hugging Face": "hf_" + "a1Bc" * 9,
    "GitHub": "ghp_" + "d2Ef" * 9,
    "GitLab": "glpat-" + "g3Hi" * 5,
    "AWS": "AKIA" + "J4KL" * 4,
    "OpenAI": "sk-" + "m5No" * 12,
    "Slack": "xoxb-" + "123456789012-" * 2 + "p6qr" * 6,
    "Google": "AIza" + "s7TuV" * 7,
    "Stripe": "sk_live_" + "w8Xy" * 6,
    "JWT": "eyJhbGciOiJIUzI1NiJ9" + ".eyJzdWIiOiIxMjM0In0" + "." + "z9Ab" * 10 + "cde",
}
