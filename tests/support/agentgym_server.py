"""Stands in for each of AgentGym's servers, refuses what that one would, and misbehaves on request.

`python agentgym_server.py PORT PID_FILE [FAULT STEP]` serves textcraft. The first process to write
the file dies or freezes at that step.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

RESET_FIELDS = {
    "textcraft": ["data_idx"],
    "babyai": ["data_idx"],
    "sciworld": ["data_idx"],
    "alfworld": ["game", "world_type"],
    "wordle": ["seed"],
    "maze": ["game"],
    "webshop": ["session_id"],
    "sqlgym": ["item_id"],
    "searchqa": ["id"],
}
CLOSING = ("textcraft", "babyai", "sciworld")


class Gym(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, name, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.name, self.url = name, f"http://127.0.0.1:{self.server_port}"
        self.key = "env_idx" if name in ("webshop", "sqlgym", "searchqa") else "id"
        self.lock = threading.Lock()
        self.games, self.seen, self.closed = [], [], []
        self.busy = {}  # route -> how many more requests get a 503
        self.silent_reset = False
        self.on_step = lambda: None

    def create(self, body):
        if self.name == "searchqa":
            assert set(body) == {"id"}
        with self.lock:
            number = self.seen.count(("create", None)) - 1
            if self.name == "sqlgym" and number >= 8:
                return number % 8
            number = len(self.games)
            self.games.append({})
        if self.name == "textcraft":
            assert body is not None
            return {"id": number, "observation": "some task", "reward": 0, "done": False}
        return number if self.key == "env_idx" else {"id": number}

    def reset(self, body):
        fields = RESET_FIELDS[self.name]
        assert set(body) == {self.key, *fields}
        self.games[body[self.key]].update(body, score=0, text=f"task {body[fields[0]]:d}")
        text = self.observation(body)
        if self.silent_reset:
            return {}
        if self.name in ("webshop", "sqlgym"):
            return [text, None]
        if self.name == "sciworld":
            return {"observation": text, "task_description": "Boil water."}
        return text if self.name == "searchqa" else {"observation": text}

    def filtered_vocab(self, body):
        return ["crane", "slate"]

    def observation(self, body):
        return self.games[int(body[self.key])]["text"]

    def step(self, body):
        assert set(body) == {self.key, "action"}
        self.on_step()
        game, action = self.games[body[self.key]], body["action"]
        if action == "complain":
            return {"error": "the game is broken"}
        reward = sum(action.encode()) % 5 / 4
        if action == "cash":
            reward = int(game["text"].removeprefix("task "))
        game["score"] += reward
        text_key = "state" if self.name in ("webshop", "sqlgym") else "observation"
        reply = {text_key: f"did {action}", "reward": reward, "done": action in ("win", "cash")}
        if self.name in ("babyai", "sciworld"):
            reply |= {"score": game["score"], "reward": 99}
        if self.name == "alfworld":
            reply["available_actions"] = ["look", "win"]
        return reply | ({"info": None} if self.key == "env_idx" else {})

    def close(self, body):
        self.closed.append(body[self.key])
        return True


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.serve(dict(parse_qsl(urlsplit(self.path).query)), ["observation", "filtered_vocab"])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        closes = ["close"] if self.server.name in CLOSING else []
        self.serve(body, ["create", "reset", "step", *closes])

    def serve(self, body, routes):
        gym = self.server
        prefix = f"/{gym.name}/" if gym.name in ("wordle", "maze") else "/"
        route = urlsplit(self.path).path.removeprefix(prefix)
        action = body.get("action")
        gym.seen.append((route, action))
        if route not in routes:
            return self.send(404, b"{}")
        if gym.busy.get(route) or action == "crash":
            gym.busy[route] = max(gym.busy.get(route, 0) - 1, 0)
            return self.send(500 if action else 503, b"not now")
        if action == "hang":
            return time.sleep(30)
        if action == "drop":
            return None
        if action == "trickle":
            return self.send(200, b" " * 300, pause=0.1)
        if action in ("html", "flood", "shapeless"):
            return self.send(200, {"html": b"<p>", "shapeless": b"[]"}.get(action, b" " * 2**25))
        try:
            return self.send(200, json.dumps(getattr(gym, route)(body)).encode())
        except (AssertionError, KeyError, IndexError) as error:
            return self.send(422, repr(error).encode())

    def send(self, status, body, pause=0):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            for piece in [b" "] * len(body) if pause else [body]:
                self.wfile.write(piece)
                time.sleep(pause)

    def log_message(self, *_):
        pass


@contextmanager
def serving(name="textcraft", port=0):
    with Gym(name, port) as gym:
        threading.Thread(target=gym.serve_forever, args=(0.02,), daemon=True).start()
        yield gym
        gym.shutdown()


def main(port, pid_file, fault=None, step=None):
    gym, is_first = Gym("textcraft", int(port)), not Path(pid_file).exists()
    with open(pid_file, "a") as file:
        print(os.getpid(), file=file)

    def misbehave():
        if sum(route == "step" for route, _ in gym.seen) >= int(step):
            os.kill(os.getpid(), {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])

    if fault and is_first:
        gym.on_step = misbehave
    print("serving", flush=True)
    gym.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
