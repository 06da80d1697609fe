"""The source of a stream's Ray Data graphs."""

from collections.abc import Iterator

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.data.block import BlockMetadata


class CoordinatorDatasource(ray.data.Datasource):
    """One task, which takes what the coordinator gives its execution."""

    def __init__(self, execution: int, coordinator: ActorHandle) -> None:
        super().__init__()
        self._number, self._coordinator = execution, coordinator

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *args: object, **kwargs: object) -> list[ray.data.ReadTask]:
        return [ray.data.ReadTask(lambda: self._read(), BlockMetadata(None, None, None, None))]

    def _read(self) -> Iterator[pa.Table]:
        raise NotImplementedError
