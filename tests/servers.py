"""lmexp's server on loopback, in threads of the test's own process."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import torch

from lmexp import InferenceEngine
from lmexp.inference.sampling import Sampling
from lmexp.serving.scheduler import Scheduler
from lmexp.serving.served import Served
from lmexp.serving.server import listen, url_of, web_server

HI = [{"role": "user", "content": "Hi"}]


@dataclass
class Server:
    url: str
    scheduler: Scheduler

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=60)

    def send(self, path, body=None, headers=None):
        """The open connection."""
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=60)
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        response = self.send(path, body, headers).getresponse()
        return response.status, json.loads(response.read())

    def wait_for_answers(self, count):
        """Until so many run or wait."""
        deadline = time.monotonic() + 30
        while sum(map(len, self.scheduler._workers.values())) != count:
            assert time.monotonic() < deadline
            time.sleep(0.005)


@contextmanager
def serving(key=None, max_new_tokens=1024, **engines):
    scheduler = Scheduler([Served(*each, Sampling(0, 1, 0), max_new_tokens) for each in engines.items()])
    worker = threading.Thread(target=scheduler.run)
    with listen("127.0.0.1", 0) as listener, web_server(scheduler, listener, key):
        worker.start()
        try:
            yield Server(url_of(listener), scheduler)
        finally:
            scheduler.stop()
            worker.join()


def ask_the_next_server(monkeypatch, question):
    """task=serve will give each of its models the question, and then stop. Gives the list that the replies go to."""
    replies, urls, run = [], [], Scheduler.run

    def ask(scheduler):
        try:
            client = Server(urls[0], scheduler).client
            for model in client.models.list():
                options = {"model": model.id, "temperature": 0, "max_tokens": 8}
                messages = [{"role": "user", "content": question}]
                replies.append(
                    client.chat.completions.create(messages=messages, **options).choices[0].message.content
                )
        finally:
            scheduler.stop()

    def run_with_a_client(scheduler):
        threading.Thread(target=ask, args=[scheduler]).start()
        run(scheduler)

    monkeypatch.setattr(
        "lmexp.serving.server.url_of", lambda listener: urls.append(url_of(listener)) or urls[0]
    )
    monkeypatch.setattr(Scheduler, "run", run_with_a_client)
    return replies


def reciting(model, tokenizer, text, pause=0.0):
    """An engine that answers every prompt with `text`. Without one, it never ends an answer."""
    engine = InferenceEngine(model, tokenizer)
    script = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.end_id] if text else None
    new_cache, answered = engine.target.new_cache, {}

    def without_reuse(prompt, *rest):
        cache = new_cache(prompt, *rest)
        answered[cache], cache.fork = len(prompt), lambda *_: None
        return cache

    def logits(tokens, caches, wanted):
        time.sleep(pause)
        for cache, own in zip(caches, tokens, strict=True):
            cache.length += len(own)
        ids = [script[max(cache.length - answered[cache], 0)] if script else 70 for cache in caches]
        return 30.0 * torch.nn.functional.one_hot(torch.tensor(ids), len(tokenizer))

    engine.target.new_cache, engine.target._logits = without_reuse, logits
    return engine
