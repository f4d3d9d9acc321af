import shlex

import pytest

from tracker.records import secrets


@pytest.mark.parametrize(
    "command",
    [
        "python t.py --password {} --lr 3",
        "python t.py --hf-token {} --wandb_api_key={} -password {} --authToken {}",
        "env HF_TOKEN={} PGPASSWORD={} AWS_SECRET_ACCESS_KEY={} MYSQL_PWD={} python t.py",
        "docker run --env=API_KEY={} -e DB_PASS={} image +wandb.apikey={}",
        "python t.py --db postgres://me:{}@db/name",
        "python t.py --notify {} --slack-webhook={} --webhook_url {} TRACKER_NOTIFY={}",
        "python t.py --to https://hooks.slack.com/{} --to=https://discord.com/api/webhooks/{}",
        "bash -c 'cd x && python t.py --token {} | tee log'",
        "bash -c 'python t.py --secret={} --lr 3'",
    ],
)
def test_a_secrets_value_is_hidden_and_nothing_else(command):
    hidden, found = secrets.hide(command.replace("{}", "s3cret"))
    assert (hidden, set(found)) == (command.replace("{}", "[hidden]"), {"s3cret"})
    assert secrets.hide(hidden)[0] == hidden


@pytest.mark.parametrize(
    "words",
    [
        ["--password", "two words"],
        ["--password=two words"],
        ["--password", "-it's two words"],
        ["sh", "-c", "train --password 'two words'"],
        ["sh", "-c", 'TOKEN="two words" train'],
    ],
)
def test_a_quoted_secret_is_hidden_whole(words):
    hidden = secrets.hide(shlex.join(words))[0]
    assert ("[hidden]" in hidden, "two" in hidden, "words" in hidden) == (True, False, False)


@pytest.mark.parametrize(
    "command",
    [
        "python t.py --tokenizer gpt2 --max-tokens 5 --token-file /a/b --pad-token '<pad>' --sort-key name",
        "python t.py --use-auth-token --epochs 3 --no-auth data.csv --monkey 3 --bypass x --no-notify x --url http://a/b",
        "env PWD=/home TOKENIZERS_PARALLELISM=false python token.py http://host:80/a@b",
        "python -c 'print(\"it is open)'  ' ' '' 'never closed",
    ],
)
def test_other_commands_stay_as_they_are(command):
    assert secrets.hide(command) == (command, [])
