"""task=serve under load: eight clients beside one, and its memory over many good, bad and abandoned requests."""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

CLIENTS, TOKENS, WAVES = 8, 128, 8
TOPICS = ["rivers", "bread", "chess", "the moon", "bicycles", "honey", "volcanoes", "libraries"]
BAD = [{"messages": []}, {"temperature": -1}, {"max_token": 1}, {"stop": 7}, {"messages": [{"role": "cook"}]}]


def post(address: str, path: str, body: dict) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address, timeout=600)
    connection.request("POST", f"/v1/{path}", json.dumps(body))
    return connection


def asking(text: str, **options) -> dict:
    return {"messages": [{"role": "user", "content": text}], **options}


def essay(address: str, topic: str) -> tuple[str, int]:
    """A streamed greedy answer, and its tokens."""
    options = {
        "temperature": 0,
        "max_tokens": TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    events = post(
        address, "chat/completions", asking(f"Write a long essay about {topic}.", **options)
    ).getresponse()
    *chunks, last = (json.loads(line[6:]) for line in events if line.startswith(b"data: {"))
    return "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks), last["usage"][
        "completion_tokens"
    ]


def measure_throughput(address: str, rounds: int) -> None:
    rates, answers = {1: [], CLIENTS: []}, {}
    for _ in range(rounds):
        for clients, measured in rates.items():
            started = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                answers[clients] = list(pool.map(lambda topic: essay(address, topic), TOPICS))
            measured.append(sum(tokens for _, tokens in answers[clients]) / (time.perf_counter() - started))
    for clients, measured in rates.items():
        rate, spread = statistics.median(measured), f"({min(measured):.1f} to {max(measured):.1f})"
        print(
            f"{clients} client(s): {rate:.1f} tokens/s {spread}, {rate / statistics.median(rates[1]):.2f}× one"
        )
    same = sum(alone == crowded for alone, crowded in zip(*answers.values(), strict=True))
    print(f"{same} of {len(TOPICS)} greedy answers are the same alone and in the crowd.", flush=True)


def mixed_request(address: str, number: int) -> str:
    """What it was, and whether it ended as it should."""
    pick = random.Random(number)
    text = " ".join(pick.choices(TOPICS, k=pick.randint(1, 20)))
    body = asking(text, max_tokens=pick.randint(1, 8), stream=pick.random() < 0.5)
    kind = pick.choices(["chat", "scored", "bad", "hang-up"], [5, 1, 2, 2])[0]
    if kind == "hang-up":
        connection = post(address, "chat/completions", body | {"max_tokens": 1000})
        time.sleep(pick.random() / 4)
        connection.close()
        return kind
    if kind == "scored":
        reply = post(
            address, "completions", {"prompt": text, "max_tokens": 1, "echo": True, "logprobs": 1}
        ).getresponse()
    else:
        reply = post(
            address, "chat/completions", body | (pick.choice(BAD) if kind == "bad" else {})
        ).getresponse()
    status, mark = (400, b'"error"') if kind == "bad" else (200, b'"finish_reason":"')
    is_right = reply.status == status and mark in reply.read().replace(b" ", b"")
    return kind if is_right else f"{kind}, FAILED"


def soak(address: str, server: psutil.Process, requests: int) -> bool:
    outcomes, size = Counter(), requests // WAVES
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(size, requests + 1, size):
            outcomes.update(pool.map(lambda number: mixed_request(address, number), range(done - size, done)))
            print(f"after {done:,} requests: {server.memory_info().rss / 1e6:,.0f} MB", flush=True)
    print(dict(outcomes))
    return not any("FAILED" in outcome for outcome in outcomes)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--rounds", type=int, default=3)
    arguments.add_argument("--requests", type=int, default=2000)
    args = arguments.parse_args()
    command = [sys.executable, Path(__file__).parents[1] / "evaluate.py", "task=serve", "task.port=0"]
    with subprocess.Popen(
        [*command, f"model.path={args.model}"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line.split("/")[2] for line in server.stdout if line.strip().startswith("API"))
            if args.rounds:
                measure_throughput(address, args.rounds)
            if args.requests and not soak(address, psutil.Process(server.pid), args.requests):
                sys.exit("Some requests did not end as they should.")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
