"""`asyncspec serve`, started as a process."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai

from tests.server import PATIENCE, wait_until


class Process:
    def __init__(self, popen):
        self.popen = popen
        self.summary = {}
        while "API" not in self.summary:
            name, value = popen.stdout.readline().split(maxsplit=1)
            self.summary[name] = value.strip()
        self.client = openai.OpenAI(base_url=self.summary["API"], api_key="none", max_retries=0, timeout=PATIENCE)
        self.http = httpx2.Client(base_url=self.summary["Demo"], timeout=PATIENCE)
        self.port = self.http.base_url.port

    def terminate(self):
        self.popen.send_signal(signal.SIGTERM)
        wait_until(lambda: self.http.get("/health").status_code == 503)


@contextmanager
def started(model, *flags):
    command = [sys.executable, "-m", "gateway", "serve", model, "--port", "0", "--threads", "1", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as popen:
        try:
            process = Process(popen)
            with process.client, process.http:
                yield process
        finally:
            popen.kill()
