"""The former home of these names, until every caller imports them from their own modules."""

from deployments.torch_runtime.attention.plain import group_by_length
from deployments.torch_runtime.batch import Batch
from deployments.torch_runtime.kv_pool import Cells, KvPool
from deployments.torch_runtime.runner import PagedRunner

__all__ = ["Batch", "Cells", "KvPool", "PagedRunner", "group_by_length"]
