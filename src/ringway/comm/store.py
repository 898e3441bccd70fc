"""Finding a job through a key-value store, such as the one that PyTorch opens."""

import secrets
import time
from typing import Protocol

from ringway.comm.identity import Identity


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...  # waits for the key


def identify_through(store: Store, rank: int, size: int) -> Identity:
    if size == 1:
        return Identity(0, 1, "")
    if rank > 0:
        store.set(f"ringway/ask/{rank}", (nonce := secrets.token_hex(16)).encode())
        while nonce not in (words := store.get("ringway/job").decode().split()):
            time.sleep(0.005)
        store.set(f"ringway/ask/{rank}", words[0].encode())
        return Identity(rank, size, words[0])
    job = secrets.token_hex(16)
    while True:
        asks = [store.get(f"ringway/ask/{peer}").decode() for peer in range(1, size)]
        if all(ask == job for ask in asks):
            return Identity(0, size, job)
        store.set("ringway/job", " ".join([job, *asks]).encode())
        time.sleep(0.005)
