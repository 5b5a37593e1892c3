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
        until(lambda: sum(map(len, self.scheduler._workers.values())) == count)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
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
    """An engine that answers every prompt with `text`, or with `text(prompt)`. Without one, it never ends an answer."""
    engine, spelling = InferenceEngine(model, tokenizer), tokenizer.backend_with_special_tokens()
    new_cache, scripts = engine.target.new_cache, {}

    def with_script(prompt, *rest):
        cache = new_cache(prompt, *rest)
        said = text(tokenizer.decode(prompt, False)) if callable(text) else text
        ids = [*spelling.encode(said, add_special_tokens=False).ids, tokenizer.end_id] if said else [70]
        scripts[cache] = len(prompt), ids
        return cache

    def logits(tokens, caches, wanted):
        time.sleep(pause)
        following = []
        for cache, own in zip(caches, tokens, strict=True):
            cache.length += len(own)
            start, ids = scripts[cache]
            following.append(ids[min(max(cache.length - start, 0), len(ids) - 1)])
        return 30.0 * torch.nn.functional.one_hot(torch.tensor(following), len(tokenizer))

    engine.target.new_cache, engine.target._logits = with_script, logits
    engine.target.fork, engine.target.shares_prefixes = lambda *_: None, False
    return engine
