import json
import os
import subprocess
import sys

from tests.support.checks import ROOT
from tests.support.server import says


def example(name, *arguments, **environment):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


def test_json_lines_become_answers_and_dead_letters(server, tmp_path):
    async def repeats(request, body):
        return says(body["input"][-1]["content"])

    server.default = repeats
    good = (ROOT / "examples" / "questions.jsonl").read_bytes()
    bad = [b"{not json", b'{"question": "caf\xe9"}', b"[1]", b'{"question": 7}', b"{}"]
    windows_file = b"\xef\xbb\xbf" + b"\r\n".join([*good.splitlines(), b"", *bad])
    (tmp_path / "in.jsonl").write_bytes(windows_file)

    done = example("beam_jsonl.py", tmp_path / "in.jsonl", tmp_path, OPENAI_BASE_URL=server.url)

    def rows(name):
        return [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    asked = [json.loads(line) for line in good.splitlines()]
    answered = sorted(rows("answers.jsonl"), key=lambda row: row["id"])
    assert answered == [{**row, "answer": row["question"]} for row in asked]
    assert [row["error_type"] for row in rows("dead_letters.jsonl")] == ["startup_failed"] * 5
    assert "runs ended: 3\ndead letters: 5" in done.stderr


def test_fraud_triage_asks_once_for_each_batch_and_freezes_once():
    assert sorted(example("beam_fraud_triage.py").stdout.splitlines()) == [
        "bank: froze card-1",
        "card-1: 3 transactions look normal",
        "card-1: frozen",
        "card-2: 2 transactions look normal",
        "model: NO",
        "model: NO",
        "model: YES",
    ]
