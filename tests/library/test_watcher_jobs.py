"""A worker that samples itself. tests/core/diagnosis/test_stalls_jobs.py has its stalls."""

import json


def test_a_worker_without_a_launcher_can_be_profiled(lab):
    code = """
        def load(): time.sleep(0.05)
        with bootstrap():
            print("joined", flush=True)
            while True: load()
        """
    lab.serve(1)
    lab.worker(code).expect("joined")
    profile = json.loads(lab.ask("profile", "--seconds", 0.5, "--json").ends().out)
    assert profile["lines"][0]["source"] == "def load(): time.sleep(0.05)"
