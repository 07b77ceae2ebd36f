"""A worker pool on a Ray cluster."""

import logging
import os

from polypsight.core.errors import PolypsightError, format_error
from polypsight.pipeline.worker_pool import ReportCallback, run_task

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

try:
    import ray
except ImportError:
    raise PolypsightError('--ray needs Ray; in the checkout: pip install ".[ray]"') from None

_GPUS_PER_WORKER = 1 / 8  # decoding is the bottleneck, so several workers share one GPU


class RayPool:
    """A `WorkerPool` with as many workers of `threads` CPUs as the cluster has on connection."""

    def __init__(self, address: str, threads: int, use_gpu: bool) -> None:
        self._owns_connection, self._is_closed = not ray.is_initialized(), False
        self._pending: set[ray.ObjectRef[str]] = set()
        try:
            if self._owns_connection:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
            message = f"{address}: no Ray cluster at this address: {format_error(error)}"
            raise PolypsightError(message) from error
        cpu_counts = [node.get("CPU", 0) for node in nodes if node.get("GPU") or not use_gpu]
        self.threads = max(1, min(threads, int(max(cpu_counts, default=0))))
        self.size = sum(int(cpu_count // self.threads) for cpu_count in cpu_counts)
        if not self.size:
            self.close()
            resource = "GPU; use --device cpu" if use_gpu else "CPUs"
            raise PolypsightError(f"{address}: the Ray cluster has no {resource}")
        gpus = _GPUS_PER_WORKER if use_gpu else 0
        # `process_in_pool` does the retrying.
        self._remote = ray.remote(num_cpus=self.threads, num_gpus=gpus, max_retries=0)(run_task)

    def submit_task(self, task_json: str, on_report: ReportCallback) -> str | None:
        if self._is_closed:
            return None
        self._pending.add(reference := self._remote.remote(task_json))
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise PolypsightError(f"a Ray worker failed: {format_error(error.cause)}") from error
        except ray.exceptions.RayError:
            return None
        finally:
            self._pending.discard(reference)

    def close(self) -> None:
        self._is_closed = True
        for reference in list(self._pending):
            ray.cancel(reference, force=True)
        if self._owns_connection:
            ray.shutdown()
