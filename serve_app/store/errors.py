"""What the store raises. Clients read the messages, so they name no path and no host."""

from deployments.errors import TooLarge, Unavailable


class StoreUnavailable(Unavailable):
    """There is no store, or it is full, locked or away."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the fleet's store cannot be used: {cause}")
        self.cause = cause


class OverQuota(TooLarge):
    """The client would keep more bytes than it may."""

    def __init__(self, quota_bytes: int) -> None:
        super().__init__(
            f"this would put your files, batches and responses over your store_quota of "
            f"{quota_bytes:,} bytes. Delete some, or ask for a higher quota",
            code="over_store_quota",
        )
