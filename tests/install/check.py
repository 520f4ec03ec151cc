"""Uses an installed asyncspec as a user would. run.sh runs it in an environment without extras, so without pytest."""

import json
import re
import runpy
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager
from importlib.metadata import files
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
MODELS = runpy.run_path(str(CHECKOUT / "tests/models.py"))  # not imported: the checkout must stay off the path
TIMEOUT = 300  # seconds for one server, from its start to its exit
PATTERN = "[a-c]{5}-[0-9]{3}"
RUNNERS = {
    "": r"native \(.*",
    "--runner torch": r"torch \(cpu, .*, because it was asked for",
    "--tensor-parallel-size 2": r"torch \(2 ranks of cpu, .*",
}
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"content-type": "application/json"})
    with OPENER.open(request, timeout=TIMEOUT) as response:
        return response.read()


@contextmanager
def serving(model, flags):
    """Yields the rows of the summary that the server prints."""
    program = Path(sys.executable).with_name("asyncspec")
    command = [program, "serve", model, "--port", "0", "--device", "cpu", "--threads", "1", *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(TIMEOUT, server.kill)
        watchdog.start()
        try:
            summary = {}
            while "API" not in summary:
                line = server.stdout.readline()
                assert line, f"`asyncspec serve {flags}` did not start"
                name, _, value = line.partition(" ")
                summary[name] = value.strip()
            yield summary
            server.terminate()
            assert server.wait() == 0
        finally:
            watchdog.cancel()
            server.kill()


def check_only_our_packages_are_installed():
    top_level = {file.parts[0] for file in files("asyncspec")} - {".."}  # the command lies in ../bin
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"asyncspec", "gateway"}, top_level


def check_serving(model, flags, runner):
    with serving(model, flags) as summary:
        assert re.fullmatch(runner, summary["Runner"]), summary
        request = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "guided_regex": PATTERN}
        (choice,) = json.loads(fetch(f"{summary['API']}/chat/completions", request))["choices"]
        assert re.fullmatch(PATTERN, choice["message"]["content"]), choice
        for file in (CHECKOUT / "web").iterdir():
            assert fetch(summary["Demo"] + file.name.removesuffix("index.html")) == file.read_bytes(), file
    print(f"Served on {summary['Runner']}.", flush=True)


def check_a_checkpoint_with_only_a_sentencepiece_model(folder):
    """transformers converts it, with libraries that it does not itself require."""
    from sentencepiece import SentencePieceTrainer

    model = MODELS["save_tiny_model"](folder)
    (folder / "tokenizer.json").unlink()
    SentencePieceTrainer.train(
        sentence_iterator=iter(MODELS["CORPUS"]),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": MODELS["CHAT_TEMPLATE"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    check_serving(model, "", RUNNERS[""])


if __name__ == "__main__":
    check_only_our_packages_are_installed()
    with tempfile.TemporaryDirectory() as scratch:
        model = MODELS["save_tiny_model"](Path(scratch, "tiny"))
        for flags, runner in RUNNERS.items():
            check_serving(model, flags, runner)
        check_a_checkpoint_with_only_a_sentencepiece_model(Path(scratch, "sentencepiece"))
