"""Reads the surface of the commands, by running them."""

import os
import re
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # seconds

# The help shows neither list, so each entry is tried.
IGNORED_FLAGS = [
    "--block-size=16",
    "--disable-log-stats",
    "--enable-auto-tool-choice",
    "--enable-chunked-prefill",
    "--enable-prefix-caching",
    "--num-lookahead-slots=1",
    "--speculative-disable-by-batch-size=1",
    "--speculative-disable-mqa-scorer",
    "--speculative-draft-tensor-parallel-size=1",
    "--speculative-max-model-len=1",
    "--swap-space=1",
    "--tool-call-parser=hermes",
    "--use-v2-block-manager",
    "--worker-use-ray",
]
SPELLINGS = [
    '--allowed-origins=["http://localhost"]',
    "--dtype=half",
    "--guided-decoding-backend=guidance",
    "--max_model_len=4K",
    "--speculative-model=[ngram]",
    '--speculative-config={"method":"ngram","num_speculative_tokens":5,"prompt_lookup_min":1,"prompt_lookup_max":2}',
]


def environment(**variables):
    """The caller's own settings are left out, and nothing may use a GPU or the hub."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("ASYNCSPEC_", "VLLM_"))}
    return (
        inherited | {"COLUMNS": "1000", "NO_COLOR": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"} | variables
    )


def run(program, *arguments, **variables):
    """`program` is one that is installed beside this Python."""
    command = [sys.executable if program == "python" else Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=environment(**variables), capture_output=True, text=True, timeout=PATIENCE
    )


@cache
def flags_in_help(*command):
    items, positions = set(), 0
    for entry in re.findall(r"^  (\S.*(?:\n {8,}.*)*)", run(*command, "--help").stdout, re.MULTILINE):
        usage, meaning, *_ = [*re.split(r"\s{2,}", entry, maxsplit=1), ""]
        names = re.findall(r"(?:^|, )(-[\w-]+)", usage)
        if not names:
            positions += 1
            names = [f"argument#{positions}"]
        default = re.search(r"(?:default: |\()([^\s()]+)\)?$", meaning)  # one word; more would be a description
        choices = re.search(r" \{?(\w+(?:[|,]\w+)+)\}?$", usage)
        for name in names:
            items.add(f"{name}={default[1]}" if default else name)
            items |= {f"{name}:{choice}" for choice in re.split("[|,]", choices[1])} if choices else set()
    return items - {"-h", "--help"}


def serve_command(model):
    return _helps("asyncspec", "asyncspec serve", "python -m gateway") | {
        "asyncspec serve, not in its help": _accepted(IGNORED_FLAGS + SPELLINGS),
        "pyproject.toml scripts": _working_scripts(),
    }


def load_tools(model):
    tools = ("benchmark", "checks soak", "checks flood", "checks scaling", "coverage", "quality", "steps")
    return _helps(*(f"python -m loadtest.{tool}" for tool in tools))


def torch_load_tools(model):
    said = run("python", "-m", "loadtest.gpu_speed").stderr  # it has no help, and stops when it finds no GPU
    asks = "GPU" in said and "Traceback" not in said
    return _helps("python -m loadtest.torch_speed") | {"python -m loadtest.gpu_speed": {"runs"} if asks else set()}


def locust(model):
    def users(*arguments):
        return set(re.findall(r"^\s+(\w+)$", run("locust", "--list", "-f", *arguments).stdout, re.MULTILINE))

    file = "loadtest/locustfile.py"
    flags = {"--workload": "loadtest/sample.jsonl", "--pause": "1"}
    return {
        f"locust -f {file}": users(file) | {flag for flag, value in flags.items() if users(file, flag, value)},
        f"locust -f {file},loadtest/rising.py": users(f"{file},loadtest/rising.py"),
    }


def load_tool_variables(model):
    commands = {
        "python -m loadtest.checks flood": "",
        "locust -f loadtest/locustfile.py": "SseUser --headless --users 1 --run-time 1m --host",
    }
    return {
        command: {"ASYNCSPEC_API_KEY"} if _key_sent_by(f"{command} {more}", "key") == "Bearer key" else set()
        for command, more in commands.items()
    }


def serve_application(model):
    code = f"""
from ray.serve import Application
from gateway.replicas.app import build
assert isinstance(build({{"model": {model!r}, "replicas": 2, "threads": 1}}), Application)
"""
    return {"gateway.replicas.app": {"build"} if run("python", "-c", code).returncode == 0 else set()}


def _helps(*commands):
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(commands, pool.map(lambda line: flags_in_help(*line.split()), commands), strict=True))


def _accepted(flags):
    """A port out of range stops the command before it loads anything, unless a flag is refused first."""

    def passes(*given):
        return "65535" in run("python", "-m", "gateway", "serve", "--port=70000", *given).stderr

    assert not passes("--made-up"), "An unknown flag must be refused first, or the known ones cannot be told from it."
    return set(flags) if passes(*flags) else {flag for flag in flags if passes(flag)}


def _working_scripts():
    """An installed script may be older than the checkout, so its declaration is run too."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"].get("scripts", {})
    calls = {name: f"import pkgutil; pkgutil.resolve_name({target!r})()" for name, target in scripts.items()}
    return {name for name, code in calls.items() if run("python", "-c", code, "--help").returncode == 0}


def _key_sent_by(command, key):
    """The Authorization header of the first request that `command URL` sends to a stand-in server."""
    sent, arrived = [None], threading.Event()

    class Listener(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["authorization"])
            arrived.set()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Listener) as server:
        server.timeout = 0.1
        program, *arguments = command.split()
        line = [Path(sys.executable).with_name(program), *arguments, f"http://127.0.0.1:{server.server_port}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(line, cwd=ROOT, env=environment(ASYNCSPEC_API_KEY=key), **quiet) as process:
            try:
                while process.poll() is None and not arrived.is_set():
                    server.handle_request()
            finally:
                process.kill()
    return sent[-1]
