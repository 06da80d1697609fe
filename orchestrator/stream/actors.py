"""The actors beside the graph. The cache's imports this file, which therefore does not import Ray Data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import ray
from ray.actor import ActorHandle

from orchestrator.cache.client import Cache
from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.events import Emit, Message
from orchestrator.logs import CallbackHandler, log
from orchestrator.storage.credentials import Credentials

_FETCH_SECONDS = 5  # a node that has lost its power sends no error, and encoding again is quicker


@dataclass(frozen=True)
class StreamActors:
    """They live on the supervisor's `node`, so the loss of another cannot take them. No image passes through them."""

    node: str
    emit: Emit
    coordinator: ActorHandle
    servers: ActorHandle | None = None
    """Their directory."""
    manager: ActorHandle | None = None
    cache_settings: CacheSettings | None = None
    listing: str = ""
    """The key of the one that they were started for."""

    def cache(self) -> Cache | None:
        manager, fetch = cast(CacheManager, _Remote(self.manager)), partial(ray.get, timeout=_FETCH_SECONDS)
        return Cache(self.cache_settings, manager, ray.put, fetch) if self.cache_settings else None


class _Remote:
    """An actor, called as if it were in this process."""

    def __init__(self, actor: ActorHandle) -> None:
        self._actor = actor

    def __getattr__(self, name: str) -> Callable[..., object]:
        return lambda *arguments: ray.get(getattr(self._actor, name).remote(*arguments))


class CacheActor(CacheManager):
    def __init__(self, settings: CacheSettings, credentials: Credentials, emit: Emit) -> None:
        credentials.adopt()
        log.addHandler(CallbackHandler(lambda text: emit(Message(text))))
        super().__init__(settings)
