"""A warm restart gives the result of a cold start. `heavy.model` takes in all that it can as it is imported."""

import sys

import pytest

LIBRARY = {
    "heavy/__init__.py": """
        import importlib, time
        IMPORTED_AT, REGISTRY, dtype = time.time(), [], "float32"
        def loss(): return 1
        def set_dtype(name): globals()["dtype"] = name
        def register(thing): REGISTRY.append(thing.__name__); return thing
        def build(): return importlib.import_module("heavy.model")
        def __getattr__(name):
            if name == "SAW": return build().SAW
            raise AttributeError(name)
        class Plugin:
            def __init_subclass__(cls): register(cls)
        class Layer: pass
        """,
    "heavy/model.py": """
        import os, random, time, heavy
        IMPORTED_AT = time.time()
        seeded = random.random() == random.Random(1).random()
        SAW = heavy.loss(), heavy.dtype, [*heavy.REGISTRY], seeded, os.getcwd(), os.getenv("MODE"), hasattr(os, "mine")
        """,
    "heavy/patcher.py": "import heavy; heavy.loss = lambda: 3; heavy.REGISTRY.append('patcher')",
    "mine/__init__.py": "",
    "mine/patches.py": "import heavy; heavy.loss = lambda: 2",
    "mine/net.py": """
        '''An ordinary module.'''
        from __future__ import annotations
        import dataclasses, logging
        from typing import TYPE_CHECKING
        from heavy import Layer
        from . import sizes
        if TYPE_CHECKING: from . import patches
        log = logging.getLogger(__name__)
        @dataclasses.dataclass(frozen=True)
        class Config:
            width: int = 2 * sizes.BASE
            names: list = dataclasses.field(default_factory=lambda: [])
        class Net(Layer):
            @property
            def width(self) -> Later: return 1
        class Wide(Net): pass
        """,
    "mine/sizes.py": "BASE = 4",
    "lib/helper.py": "import heavy",
}
ENDING = """
model = sys.modules["heavy.model"]
print("result", model.SAW, globals().get("kept"))
print("is warm", model.IMPORTED_AT < began)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    while not os.path.exists({go!r}): time.sleep(0.02)
    sys.exit(3)
"""
NOTICED = {
    "patch": "heavy.loss = lambda: 2",
    "patch of the standard library": "setattr(os, 'mine', 1)",
    "seed": "import random; random.seed(1)",
    "folder": "os.chdir('lib')",
    "default": "heavy.set_dtype('float64')",
    "native variable": "os.putenv('MODE', 'x'); os.environ._data[b'MODE'] = b'x'",
    "decorator": "@heavy.register\ndef mine(): pass",
    "subclass": "class Mine(heavy.Plugin): pass",
    "container": "heavy.REGISTRY.append('mine')",
    "callback": "sorted(['float64'], key=heavy.set_dtype)",
    "default argument": "def mine(given=heavy.set_dtype('float64')): pass",
    "own module": "from mine import patches",
    "own function": "def prepare(): heavy.set_dtype('float64')\nprepare()",
    "handler": "try: int(os.environ['TORCHELASTIC_RUN_ID'] + '!')\nexcept ValueError: heavy.set_dtype('float64')",
    "lazy import": "heavy.loss = lambda: 2; heavy.build()",
    "lazy attribute": "heavy.loss = lambda: 2; from heavy import SAW",
    "name taken before a patch": "from heavy import loss; import heavy.patcher; kept = loss()",
    "container read before it grows": "kept = len(heavy.REGISTRY); import heavy.patcher",
}
HARMLESS = {
    "path": """
from pathlib import Path
ROOT = Path(__file__).resolve().parent
if str(ROOT / "lib") not in sys.path: sys.path.insert(0, os.path.join(ROOT, "lib"))
import helper
kept = sys.path""",
    "warnings and logging": """
import logging, warnings
warnings.filterwarnings("ignore", category=UserWarning)
logging.basicConfig(level=logging.INFO, format="%(message)s")
logging.getLogger(__name__).info(f"starting {sys.argv[1:]}")""",
    "variables": """
rank = int(os.environ.get("RANK", 0))
if rank == 0: print("attempt", os.environ["TORCHELASTIC_RESTART_COUNT"])
kept = os.getenv("MODE")
os.environ.setdefault("MODE", "fast")
os.environ["MODE"] = os.environ["MODE"] + "er" """,
    "arguments": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.1)
kept = parser.parse_args().rate""",
    "own modules": "from mine.net import Config, Net\ntry: import absent\nexcept ImportError: absent = None",
    "main": "def main():\n    from heavy import SAW\n    heavy.set_dtype('float64')\nif __name__ == '__main__': main()",
}


def generations(lab, lines, way=""):
    """Returns the result of each, whether the second was warm, and what the launcher said."""
    for name, text in LIBRARY.items():
        (lab.folder / name).parent.mkdir(exist_ok=True)
        lab.plain(text, name)
    ending = ENDING.format(go=str(lab.folder / "go"))
    script = lab.plain(f"import os, sys, time\nbegan = time.time()\nimport heavy\n{lines}\nimport heavy.model{ending}")
    command = {"": [script], "-m": [way, script.stem], "-c": [way, script.read_text()]}[way]
    job = lab.tracker("run", "--max-restarts", 1, "--preload", "heavy", "--", sys.executable, *command)
    job.expect("are parked")
    lab.touch()
    texts = [text for _, text in job.ends().messages]
    return [text for text in texts if text.startswith("result")], "is warm True" in texts, job.err


@pytest.mark.parametrize("lines", NOTICED.values(), ids=NOTICED)
def test_an_import_that_could_notice_what_came_before_is_left_to_the_script(lab, lines):
    (cold, warm), _, said = generations(lab, lines)
    assert warm == cold
    assert "only partly warm" in said


def test_so_is_one_after_a_line_that_only_a_restart_runs(lab):
    (first, second), _, _ = generations(lab, "if os.path.exists('go'): heavy.set_dtype('float64')")
    assert "float32" in first and "float64" in second


@pytest.mark.parametrize("lines", HARMLESS.values(), ids=HARMLESS)
def test_harmless_lines_keep_a_restart_warm(lab, lines):
    (cold, warm), is_warm, _ = generations(lab, lines)
    assert warm == cold and is_warm


@pytest.mark.parametrize("way", ["-m", "-c"])
def test_a_module_or_a_string_is_followed_as_a_file_is(lab, way):
    (cold, warm), is_warm, _ = generations(lab, "kept = sys.path", way)
    assert warm == cold and is_warm
