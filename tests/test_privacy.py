import pytest

from moebench import privacy


@pytest.fixture(autouse=True)
def someone(monkeypatch):
    monkeypatch.setattr(privacy, "_identity", lambda: ("/data/u/carol", "carol", ["gpu7.example.org", "gpu7"]))
    monkeypatch.setattr(privacy, "_given_secrets", set())
    privacy.hide_values({"WANDB_API_KEY": "0123456789abcdef", "MAX_TOKENS": "16777216", "TOKENIZER_PATH": "a/folder"})


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/data/u/carol/k.py"', 'File "~/k.py"'),
        ("/home/dave/x and /Users/erin", "~/x and ~"),
        ("/scratch/carol/m", "/scratch/<user>/m"),
        ("/opt/env/lib/python3.12/site-packages/vllm/a.py", "<site>/vllm/a.py"),
        ("carol@gpu7.example.org, torchinductor_carol on gpu7", "<user>@<host>, torchinductor_<user> on <host>"),
        ("key 0123456789abcdef", "key <redacted>"),
        ("make --api-key hunter22 --token hunter22 -j8", "make --api-key <redacted> --token <redacted> -j8"),
        ("DB_PASS=hunter22 GH_PAT=hunter22", "DB_PASS=<redacted> GH_PAT=<redacted>"),
        ("bad hf_" + "a" * 34, "bad <redacted>"),
        ("https://dave:hunter2@example.org/x", "https://<redacted>@example.org/x"),
        ("Authorization: Bearer abcdefgh1234", "Authorization: Bearer <redacted>"),
        ("[--auth-token, hunter22, --password, 12345678]", "[--auth-token, <redacted>, --password, <redacted>]"),
        ('["--password", "open sesame", "-v"]', '["--password", "<redacted>", "-v"]'),
        ("  - --password  # mine\n  - hunter22\n", "  - --password  # mine\n  - <redacted>\n"),
        ("# - '--api-key'\r\n#   - 'hunter22'", "# - '--api-key'\r\n#   - '<redacted>'"),
        ("# HF_TOKEN: hunter22\n# the API key is HunterTwo", "# HF_TOKEN: <redacted>\n# the API key is <redacted>"),
        ("HF_TOKEN = hunter22 api_key = 'hunter22'", "HF_TOKEN = <redacted> api_key = '<redacted>'"),
        ("WANDB_KEY=" + "0f" * 20 + " HF_TOKEN: opensesame", "WANDB_KEY=<redacted> HF_TOKEN: <redacted>"),
        ("Authorization: Basic aHVudGVyMjI=", "Authorization: Basic <redacted>"),
        ("curl -u bob:hunter22 -H x-api-key:hunter22", "curl -u bob:<redacted> -H x-api-key:<redacted>"),
        ("--token \\\n  hunter22 {'api_key': ['hunter22']}", "--token \\\n  <redacted> {'api_key': ['<redacted>']}"),
        ("- --token\n- >-\n  hunter22", "- --token\n- >-\n  <redacted>"),
        ("bad sk-" + "a" * 24, "bad <redacted>"),
        ("MY_SECRET=hunter22 {'api_key': 'hunter22'}", "MY_SECRET=<redacted> {'api_key': '<redacted>'}"),
    ],
)
def test_private_text_goes(text, scrubbed):
    assert privacy.scrub(text) == scrubbed


@pytest.mark.parametrize(
    "text",
    [
        "tokens=[1,8,32]",
        "MAX_TOKEN_TILE=narrow BYPASS=always MOE_CONFIG_KEY=triton",
        "the token budget",
        "16777216 a/folder carolina",
        "eos_token=151643",
        "token: unexpected",
        "per_token_quant=False",
        "[--eos-token, 151643, --use-token, --enforce-eager]",
        "server_args:\n  - --use-token\nformat: fp8-block",
        "# the first token is slowest",
        "# the first token is 25.3ms late",
        "sk-decode-small-batch",
    ],
)
def test_ordinary_text_stays(text):
    assert privacy.scrub(text) == text


def test_a_secret_that_a_scenario_names_is_hidden_wherever_a_server_prints_it():
    privacy.hide_named_secrets("server_args: [--password, hunter22]  # pass --hf-token through the environment")
    privacy.hide_named_secrets("--auth-token opensesame", is_command=True)
    assert privacy.scrub("hunter22 opensesame throughput") == "<redacted> <redacted> throughput"
