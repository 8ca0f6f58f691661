"""Stand-ins for the tests of `rlfuse.agents`: workers without Ray, and an upstream server."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import httpx
import psutil
from anyio.from_thread import start_blocking_portal

from rlfuse.agents import Proxy, Store, Trainer, algo
from rlfuse.agents._algorithms._base import block_on
from rlfuse.agents._worker import work


def without_ray():
    """The real workers and their forks, held by this process instead of Ray actors."""

    @contextmanager
    def launch(*arguments):
        with ThreadPoolExecutor(1) as thread:
            yield thread.submit(work, *arguments)

    return patch("rlfuse.agents._trainer._ray_workers", lambda **_: nullcontext(launch))


def run_tasks(agent, tasks, configs=None, **options):
    """Return each task's finished rollout and its spans. `configs` is by task."""

    @algo
    async def run_all(*, store):
        ids = [
            (await store.enqueue_rollout(task, config=configs and configs.get(task))).rollout_id
            for task in tasks
        ]
        done = await store.wait_for_rollouts(rollout_ids=ids, timeout=600)
        assert len(done) == len(tasks)
        return [(one, await store.query_spans(one.rollout_id)) for one in done]

    return Trainer(algorithm=run_all, **options).fit(agent)


def rewards_of(spans):
    return [span.attributes["reward"] for span in spans if span.name == "rlfuse.reward"]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def written(path):
    return path.exists() and path.read_text()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def post(url, body):
    """A call without the cost of a client's TLS setup."""
    return httpx.post(url, json=body, timeout=300, verify=False, trust_env=False)


def ask(resources, text, **more):
    body = {"messages": [{"role": "user", "content": text}], **more}
    response = post(f"{resources['main_llm'].endpoint}/chat/completions", body)
    if response.is_error:
        raise RuntimeError(response.text)
    return response.json()["choices"][0]["message"]["content"]


class Served:
    """A running proxy and its store, with no workers: the test is the agent."""

    def __init__(self, store, proxy):
        self.store, self.proxy = store, proxy

    def attempt(self, **resources):
        block_on(self.store.add_resources(resources))
        block_on(self.store.enqueue_rollout("a task"))
        return self.proxy._assignment(block_on(self.store.dequeue_rollout()), resources, "process")

    def spans(self, attempt):
        return block_on(self.store.query_spans(attempt.rollout.rollout_id))

    def finish(self, attempt, reward=1.0):
        """Return what an adapter takes."""
        self.store._conclude(attempt.rollout.attempt, reward, None)
        [rollout] = block_on(self.store.query_rollouts(rollout_ids=[attempt.rollout.rollout_id]))
        return rollout, self.spans(attempt)


@contextmanager
def served(folder, **options):
    proxy = Proxy(**options)
    with (
        Store(folder / "store.db") as store,
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(proxy._serving(store, {})),
    ):
        yield Served(store, proxy)


def completion(content, **choice):
    message = {"role": "assistant", "content": content}
    return {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "scripted",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop", **choice}],
    }


@contextmanager
def scripted_endpoint(script):
    """`script(body)` returns text, a completion, `(status, body[, headers])`, or None to hang up.

    Yields the server, with its `url` and the `requests` that it got, as `(headers, body)`.
    """

    routes = ("/v1/chat/completions", "/v1/completions")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.headers, body))
            answer = script(body) if self.path in routes else (404, {})
            if answer is None:
                self.connection.shutdown(2)
                return
            status, answer, *headers = answer if isinstance(answer, tuple) else (200, answer)
            data = json.dumps(completion(answer) if isinstance(answer, str) else answer).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            for header in dict(*headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
