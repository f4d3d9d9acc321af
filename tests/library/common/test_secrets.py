import json
import shlex
from urllib.parse import quote

import pytest

from tracker_proto import limits
from tracker_proto.v1 import tracker_pb2 as pb
from worker._client.privacy import Privacy
from worker._common import secrets
from worker._common.hiding import Hider
from worker._common.text import cut, cut_middle

MADE_UP = "q7Zp2Lm9Xc4Vb8Nw"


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
        "tracker run '--restart-args=--hf-token {} --resume' --env 'ARGS=--password {}' t.py",
        "bash -c 'export HF_TOKEN={}; PGPASSWORD={} python t.py'",
        """python t.py --config '{"api_key": "{}", "lr": 3}' --args '["--token","{}"]'""",
        "python t.py --header 'Authorization: Bearer {}' -H 'X-Api-Key: {}' --model name=m,api_key={},seed=1",
        "python t.py --repo https://{}@host/repo --data https://host/a?sv=1&sig={}&sp=r",
        "python t.py --opts WANDB.API_KEY {} SOLVER.LR 3 --api-keys {} {} --hf-token-write {} data",
        "python t.py --passwd {} --db-pass {} --apikey {} --pin {} --use_wandb {}",
    ],
)
def test_a_secrets_value_is_hidden_and_nothing_else(command):
    hidden, found = secrets.hide(command.replace("{}", MADE_UP))
    assert (hidden, set(found)) == (command.replace("{}", "[hidden]"), {MADE_UP})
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
        "docker run -e HF_TOKEN image git@host:repo ssh://git@host --pin-memory 1 --input-keys a b server.key t.py",
    ],
)
def test_other_commands_stay_as_they_are(command):
    assert secrets.hide(command) == (command, [])


def test_a_short_secret_is_hidden_in_the_command_and_in_no_line():
    assert secrets.hide("t.py --pin 483920 --password postgres") == ("t.py --pin [hidden] --password [hidden]", [])


@pytest.mark.parametrize(
    "variable",
    [
        "HF_TOKEN={}",
        "SECRET_KEY_BASE={}",
        "WANDBKEY={}",
        "SLURM_JWT={}",
        "API_KEYS=first-made-up,{}",
        "DATABASE=postgres://me:{}@db/name",
        'SM_HPS={"epochs": 3, "hub_token": "{}"}',
        "STORAGE=AccountName=name;AccountKey={};Suffix=net",
        "PRIVATE_KEY=-----BEGIN-----\n{}\n-----END-----",
    ],
)
def test_a_variables_secret_is_hidden_where_it_stands_alone(variable):
    name, _, value = variable.replace("{}", MADE_UP).partition("=")
    assert Hider(secrets.of_variable(name, value)).lines(["a", f"b {MADE_UP}."]) == ["a", "b [hidden]."]


@pytest.mark.parametrize(
    "variable",
    [
        *("EOS_TOKEN=</s>", "PAD_TOKEN=<|endoftext|>", "EOT_TOKEN=<|eot_id|>", "TRIGGER_TOKEN=some_person"),
        *("TOKENIZERS_PARALLELISM=false", "MAX_TOKENS=4096", "POSTGRES_PASSWORD=postgres", "DB_PASSWORD=0.12345678"),
        *("SSH_AUTH_SOCK=/tmp/ssh-q3Zr81Lm4Tx7/agent.42", "HF_TOKEN_PATH=/home/me/token", "HF_TOKEN=~/my/token"),
        *("MODEL_KEY=llama-3.1-8b-instruct", "KEY=checkpoints/run1", "TOKEN_URL=https://host/q3Zr81Lm4Tx7"),
        *("REPO=git@host:repo", "REPO=ssh://git@host", "DB=postgres://postgres:postgres@db", "PIN=123456789012"),
        "ROW=http://host:8080,somebody@example.org",
    ],
)
def test_what_only_looks_like_a_secret_garbles_no_line(variable):
    name, _, value = variable.partition("=")
    flag = "--" + name.lower().replace("_", "-")
    hider = Hider([*secrets.of_variable(name, value), *secrets.of_command([flag, value])])
    assert hider.lines(lines := [variable, f"step 4096 {value}"]) is lines


@pytest.mark.parametrize(
    "show", [str, repr, ascii, json.dumps, shlex.quote, lambda text: repr(text.encode()), lambda text: quote(text, "")]
)
@pytest.mark.parametrize("again", [str, repr, json.dumps])
def test_a_secret_is_found_however_it_is_escaped(show, again):
    secret = "left'\"\\é/right"
    hidden = Hider([secret]).text(again(show(secret)))
    assert ("[hidden]" in hidden, "left" in hidden, "right" in hidden) == (True, False, False)


def test_fields_stay_json_and_their_numbers_stay():
    fields = {"loss": 0.12345678, MADE_UP: ['a"b-made-up', {"to": f"https://me:{MADE_UP[::-1]}@host"}]}
    assert json.loads(Hider([MADE_UP, 'a"b-made-up']).fields(json.dumps(fields))) == {
        "loss": 0.12345678,
        "[hidden]": ["[hidden]", {"to": "https://me:[hidden]@host"}],
    }


@pytest.mark.parametrize("length", range(10, 120))
def test_no_cut_leaves_half_of_a_secret(length):
    text = f"{'.' * 10}{MADE_UP} ftp://me:{MADE_UP.swapcase()}@host {'.' * 100}{MADE_UP}{'.' * 10}"
    halves = [form[start : start + 4] for form in (MADE_UP, MADE_UP.swapcase()) for start in range(len(form) - 3)]
    for shorten in (cut, cut_middle):
        hidden = Hider([MADE_UP]).excerpt(shorten(text, length))
        assert [half for half in halves if half in hidden] == []


@pytest.mark.parametrize("unit", ["://", "://a:", "://a@", "@", "?a=", "?token", "&key", "&sig=a", MADE_UP[:-1]])
def test_a_hostile_line_is_got_through(unit):
    """A time that grew with the square of its length would be hours."""
    line = "?a=@" + unit * (limits.MIB // len(unit))
    assert Hider([MADE_UP]).lines([line]) == [line]


def test_a_report_is_classified_before_it_is_hidden():
    privacy, report = Privacy(), pb.Exit(cause="RuntimeError: NCCL error: ncclRemoteError")
    privacy.add_tokens(["ncclRemoteError"])
    privacy.hide_report(report)
    assert (report.cause, report.consequence) == ("RuntimeError: NCCL error: [hidden]", pb.CONSEQUENCE_LOST_PEER)
