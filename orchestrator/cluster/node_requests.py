"""Asking the autoscaler for nodes.

Each missing worker or actor is one pending placement group. Unlike `request_resources`, these add to other jobs'
requests, end with the job, and hold what arrives until the job can use it.
"""

from collections.abc import Mapping, Sequence

from orchestrator.cluster.capacity import Bundle
from orchestrator.lazy import ray


class NodeRequests:
    def __init__(self) -> None:
        self._groups: list[tuple[Mapping[str, float], ray.util.placement_group.PlacementGroup]] = []

    def set(self, bundles: Sequence[Mapping[str, float]]) -> None:
        missing, kept = list(bundles), []
        for bundle, group in self._groups:
            if bundle in missing:
                missing.remove(bundle)
                kept.append((bundle, group))
            else:
                ray.util.remove_placement_group(group)
        self._groups = kept + [(bundle, ray.util.placement_group([dict(bundle)])) for bundle in missing]

    def arrived(self) -> list[Bundle]:
        tables = [(bundle, ray.util.placement_group_table(group)) for bundle, group in self._groups]
        return [
            Bundle(table["bundles_to_node_id"][0], bundle.get("CPU", 0), bundle.get("GPU", 0))
            for bundle, table in tables
            if table["state"] == "CREATED"
        ]
