"""Parked processes. `heavy` stands in for a framework."""

import json
import signal
import sys

import psutil
import pytest

from support.lab import eventually, is_alive

HEAVY = "import os, time\nIMPORTED_AT = time.time()\nos.environ['SET_BY_HEAVY'] = '1'\n"
SCRIPT = """
import time
began = time.time()
import json, os, signal, sys, threading
{before}
import heavy
{after}
view = dict(
    argv=sys.argv, path=sys.path, name=__name__, flags=repr(sys.flags), threads=threading.active_count(),
    files=len(os.listdir("/proc/self/fd")), nice=os.nice(0), leads=os.getsid(0) == os.getpid(),
    signals=[str(signal.getsignal(n)) for n in (2, 13, 15)],
    variables=dict(os.environ, TRACKER_SEAT=os.environ["TRACKER_SEAT"].encode().hex()),  # Lines would hide it.
    site=hasattr(sys.modules.get("sitecustomize"), "MINE"),
)
print(json.dumps(dict(is_warm=heavy.IMPORTED_AT < began, view=view)))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists("go"): time.sleep(0.02)
    sys.exit(3)
"""
PER_GENERATION = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TRACKER_SEAT")


def write(lab, files):
    for name, text in files.items():
        (lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
        lab.plain(text, name)


def start(lab, heavy=HEAVY, before="", after="", wrapper=(), **options):
    if heavy:
        lab.plain(heavy, "heavy.py")
    script = lab.plain(SCRIPT.format(before=before, after=after))
    command = *wrapper, sys.executable, script, "an argument"
    return lab.tracker("run", "--max-restarts", 1, "--preload", "heavy", *command, **options)


def both_generations(lab, job):
    lab.touch()
    return [json.loads(text) for _, text in job.ends().messages]


def test_a_script_cannot_tell_a_parked_process_from_a_cold_one(lab):
    (lab.folder / "site").mkdir()
    lab.plain("MINE = True", "site/sitecustomize.py")
    job = start(lab, env={"PYTHONPATH": lab.folder / "site"})
    job.expect("are parked")
    cold, warm = both_generations(lab, job)
    assert (cold["is_warm"], warm["is_warm"], warm["view"]["site"]) == (False, True, True)
    for name in PER_GENERATION:
        assert cold["view"]["variables"].pop(name) != warm["view"]["variables"].pop(name)
    assert cold["view"] == warm["view"]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"before": "os.umask(0o22)"}, "train.py:5 may do something that later imports notice"),
        ({"before": "os.environ['SET_BY_HEAVY'] = '2'"}, "importing heavy changes SET_BY_HEAVY"),
        ({"before": "import grpc"}, r"importing grpc may do something .*--preload"),
        ({"heavy": f"{HEAVY}os.environ['MASTER_ADDR']"}, r"heavy cannot be imported early \(KeyError"),
        ({"heavy": f"{HEAVY}import sys\nif 'MASTER_ADDR' not in os.environ: os._exit(5)"}, "has ended .exit status 5"),
        (
            {"heavy": f"{HEAVY}import sys\n_initialized = True\nsys.modules['torch.cuda'] = sys.modules['heavy']"},
            "importing heavy starts to use a device",
        ),
        ({"wrapper": ("sh", "-c", 'echo >> ran; exec "$@"', "-")}, "a shell or another wrapper"),
    ],
)
def test_where_parking_is_not_safe_it_says_why(lab, changes, why):
    job = start(lab, **changes)
    job.expect(f"restarts will be cold, because .*{why}")
    assert [one["is_warm"] for one in both_generations(lab, job)] == [False, False]
    assert "wrapper" not in changes or (lab.folder / "ran").read_text() == "\n\n"


@pytest.mark.parametrize(
    ("edited", "why"),
    [
        (None, "TORCHELASTIC_RESTART_COUNT has changed"),
        *((name, f"{name} has changed") for name in ("heavy/model.py", "heavy/sizes.yaml", "heavy/new.py", "train.py")),
    ],
)
def test_a_parked_process_that_has_gone_stale_starts_afresh(lab, edited, why):
    read = "" if edited else "os.environ.get('TORCHELASTIC_RESTART_COUNT')"
    files = {"__init__.py": f"{HEAVY}from . import model\n{read}", "model.py": "", "sizes.yaml": ""}
    library = lab.folder.with_name(f"library of {lab.folder.name}")  # It is not in the script's folder.
    write(lab, {library / "heavy" / name: text for name, text in files.items()})
    job = start(lab, heavy="", env={"PYTHONPATH": library})
    job.expect("are parked")
    if edited:
        lab.touch(edited if edited == "train.py" else library / edited)
    assert [one["is_warm"] for one in both_generations(lab, job)] == [False, False]
    assert why in job.err


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "SET_BY_HEAVY"])
def test_an_early_import_sees_the_variables_that_the_script_sets_before_it(lab, name):
    driver = (
        f"import ctypes; getenv = ctypes.CDLL(None).getenv; getenv.restype = ctypes.c_char_p; SAW = getenv(b'{name}')"
    )
    write(lab, {"heavy/__init__.py": HEAVY, "heavy/driver.py": f"{HEAVY.splitlines()[0]}\nAT = time.time()\n{driver}"})
    after = f"was = os.getenv('{name}'); os.environ['{name}'] = '3'; from heavy.driver import AT, SAW"
    job = start(lab, after=f"{after}; assert was != '3' and SAW == b'3'; heavy.IMPORTED_AT = AT")
    job.expect("are parked")
    assert [one["is_warm"] for one in both_generations(lab, job)] == [False, True]


def test_a_rank_that_has_finished_is_not_taken_for_a_wrapper(lab):
    hasty = """
        import os, runpy
        from tracker.agent.children import warm
        class Patience:  # It runs out when the test says so.
            def __lt__(self, seconds): return os.path.exists("go")
        warm._PROBE_SECONDS, warm._CHECK_SECONDS = Patience(), 0.01
        runpy.run_module("tracker", run_name="__main__")
        """
    script = lab.script("until('go' if os.environ['RANK'] == '0' else 'end')")
    job = lab.start(sys.executable, lab.plain(hasty, "hasty.py"), "run", "-n", 2, "--warm", sys.executable, script)
    job.expect("are parked")
    lab.touch()
    eventually(lambda: len(psutil.Process(job.pid).children()) == 4)  # A rank, two parked, and the watchdog.
    lab.touch("end")
    assert "cold" not in job.ends().err


NOTES_ITS_RUN = "import os; print(os.environ['TORCHELASTIC_RESTART_COUNT'], file=open('ran', 'a'), flush=True)"
FLAX = "site-packages/flax.py"  # One of the frameworks that are preloaded unasked.


@pytest.mark.parametrize(
    ("files", "imports", "said"),
    [
        # A package may look the user's module up, as transformers does.
        (
            {"datasets.py": NOTES_ITS_RUN, FLAX: f"{HEAVY}import importlib.util; importlib.util.find_spec('datasets')"},
            "import flax, datasets",
            "are parked",
        ),
        ({"datasets/coco.py": NOTES_ITS_RUN, FLAX: HEAVY}, "import datasets.coco", "cold, because coco.py:1"),
        ({"editable/optax.py": NOTES_ITS_RUN, FLAX: HEAVY}, "import optax", "cold, because optax.py:1"),
        (
            {"editable/sitecustomize.py": f"import sys\nif 'train.py' in sys.argv[0]: {NOTES_ITS_RUN}", FLAX: HEAVY},
            "",
            "cold, because sitecustomize.py:2",
        ),
        (
            {"wave.py": NOTES_ITS_RUN, FLAX: f"{HEAVY}try: import wave\nexcept: pass"},
            "",
            "cold, because flax cannot be imported early: it would run your own .*wave.py",
        ),
        (
            {"later/plugin.py": NOTES_ITS_RUN, FLAX: f"{HEAVY}try: import plugin\nexcept ImportError: pass"},
            "sys.path.append('later')",
            "cold, because .* your own .*plugin.py",
        ),
    ],
    ids=["same name", "namespace", "editable", "sitecustomize", "pulled in", "appended"],
)
def test_no_module_of_the_users_runs_early_unasked(lab, files, imports, said):
    write(lab, files)
    script = lab.plain(SCRIPT.format(before=imports, after="").replace("import heavy", "import flax as heavy"))
    env = {"PYTHONPATH": f"{lab.folder}/site-packages:{lab.folder}/editable"}
    job = lab.tracker("run", "--max-restarts", 1, "--warm", sys.executable, script, env=env)
    job.expect(said)
    assert (lab.folder / "ran").read_text() == "0\n"
    assert [one["is_warm"] for one in both_generations(lab, job)] == [False, said == "are parked"]
    assert (lab.folder / "ran").read_text() == "0\n1\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, None])
def test_a_parked_process_never_runs_its_script_early_nor_outlives_the_launcher(lab, number):
    lab.plain(HEAVY, "heavy.py")
    job = lab.run(2, "print(file=open('ran', 'a'), flush=True); until('go')", "--preload", "heavy")
    job.expect("are parked")
    family = [process.pid for process in psutil.Process(job.pid).children()]
    job.signal(number) if number else lab.touch()
    job.wait()
    eventually(lambda: not any(map(is_alive, family)))
    assert (len(family), (lab.folder / "ran").read_text()) == (5, "\n\n")


def test_bad_flags_are_named(lab):
    assert "not 'a/b.py'" in lab.tracker("run", "--preload", "torch, a/b.py", "true").ends(2).err
    assert "leave out --no-probe" in lab.tracker("run", "--warm", "--no-probe", "true").ends(2).err


SURVIVES = """
    import ctypes, gc, os, signal, sys, time
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1": sys.exit()
    while os.environ["RANK"] == "1":
        os._exit(3) if os.path.exists("ready") else time.sleep(0.02)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    libc = ctypes.CDLL(None)
    libc.fopen.restype = libc.strdup.restype = ctypes.c_void_p
    libc.__cxa_atexit(libc.mkdir, ctypes.c_void_p(libc.strdup(b"torn down")), None)
    libc.__cxa_atexit(libc.usleep, 500_000, None)
    {holds}
    libc.printf(b"from C\\n")
    os.mkdir("ready")
    time.sleep(60)
    """
IN_A_CYCLE = "; kept = [kept]; kept.append(kept)"
HOLDINGS = {
    "nothing": "print('all', end='', file=open('kept', 'w'))",
    "file": f"kept = open('kept', 'w'); kept.write('all'); kept.flush(){IN_A_CYCLE}",
    "native file": "libc.fputs(b'all', ctypes.c_void_p(libc.fopen(b'kept', b'w')))",
    "finalizer": "kept = type('Saver', (), {'__del__': lambda self, open=open: open('kept', 'w').write('all')})()"
    + IN_A_CYCLE,
}


@pytest.mark.parametrize("holds", HOLDINGS.values(), ids=HOLDINGS)
def test_a_survivor_runs_its_native_exit_handlers_and_writes_what_it_holds(lab, holds):
    job = lab.run_plain(2, SURVIVES.format(holds=holds), "--warm", "--max-restarts", 1).ends()
    assert (lab.folder / "torn down").exists() and (lab.folder / "kept").read_text() == "all" and "from C" in job.out


def test_cycles_that_only_hold_memory_are_left_to_the_kernel(lab):
    code = """
        import gc
        from worker._probe.warm import teardown
        before = gc.get_freeze_count()
        teardown.shorten()
        print("is short:", gc.get_freeze_count() > before)
        """
    assert "is short: True" in lab.run_plain(1, code, "--no-probe").ends().out
