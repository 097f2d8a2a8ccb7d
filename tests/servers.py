"""Run the services on loopback: in a thread, as the command, or in a fork that can be killed cheaply."""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import uvicorn

TOKENS = {"OTK_PREDICT_TOKEN": "see", "OTK_DELETE_TOKEN": "erase", "OTK_PROVIDER_TOKEN": "lend"}


def create_client(url, token=None):
    return httpx.Client(
        base_url=url, headers={"Authorization": f"Bearer {token}"} if token else {}, trust_env=False, timeout=60
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_ready(port, is_alive):
    url = f"http://127.0.0.1:{port}"
    with create_client(url) as http_client:
        while is_alive():
            try:
                http_client.get("/health").raise_for_status()
                return url
            except httpx.TransportError:
                time.sleep(0.02)
    raise RuntimeError("The server ended before it answered.")


@contextmanager
def serve_in_thread(app, port=None):
    port = port or find_free_port()
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="critical"))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield wait_until_ready(port, thread.is_alive)
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serve_in_subprocess(*options, cwd=None):
    port = find_free_port()
    arguments = [sys.executable, "-m", "otk", "serve", "--port", str(port), *map(str, options)]
    with subprocess.Popen(arguments, cwd=cwd, env=os.environ | TOKENS, stdout=subprocess.DEVNULL) as process:
        try:
            yield wait_until_ready(port, lambda: process.poll() is None)
        finally:
            process.terminate()


@contextmanager
def serve_in_fork(create_app):
    """Yield the URL and the process. torch must be on one thread, since its pool does not survive a fork."""
    port = find_free_port()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: uvicorn.run(create_app(), port=port, log_level="critical")
    )
    process.start()
    try:
        yield wait_until_ready(port, process.is_alive), process
    finally:
        process.kill()
        process.join()


def erase_until_killed(create_app, classes, seconds):
    """Request one class after another, kill the server after `seconds`, and return the acknowledged ones."""
    acknowledged = []
    with serve_in_fork(create_app) as (url, process), create_client(url, "erase") as http_client:
        timer = threading.Timer(seconds, process.kill)
        timer.start()
        try:
            for index in classes:
                http_client.post("/requests/classes", json={"classes": [index]}).raise_for_status()
                acknowledged.append(index)
        except httpx.TransportError:
            pass
        timer.join()
    return acknowledged
