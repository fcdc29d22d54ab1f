"""The policy behind every `memory_budget_bytes` argument."""

DEFAULT_MEMORY_BUDGET_BYTES = 2**30

# Loading reads whole records, even if the specs need a small part of them. Reading more than this
# multiple of the budget would delay the first batch too long.
_MAX_BYTES_READ_PER_BUDGET_BYTE = 4


class MemoryBudget:
    """Decides how much of a dataset is cached in memory. What does not fit is streamed.

    Args:
        limit_bytes: The maximum total size of the cached data.

    Attributes:
        reserved_bytes: The sum of the successful reservations.
        is_exceeded: Whether any reservation has failed.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.reserved_bytes = 0
        self.is_exceeded = False

    def is_within_limit(self, decoded_bytes: float, file_bytes: int = 0) -> bool:
        """Returns whether data of this size in memory and on disk should be cached entirely."""
        max_file_bytes = _MAX_BYTES_READ_PER_BUDGET_BYTE * self.limit_bytes
        return decoded_bytes <= self.limit_bytes and file_bytes <= max_file_bytes

    def try_reserve(self, byte_count: int) -> bool:
        """Reserves `byte_count` bytes if they are available, and returns whether they were."""
        if self.reserved_bytes + byte_count > self.limit_bytes:
            self.is_exceeded = True
            return False
        self.reserved_bytes += byte_count
        return True

    def compute_capacity(self, item_bytes: float) -> int:
        """Returns how many items of `item_bytes` bytes each fit in the limit."""
        return int(self.limit_bytes / item_bytes)

    def create_fraction(self, divisor: int) -> MemoryBudget:
        """Returns an empty budget for one of `divisor` consumers that share this limit equally."""
        return MemoryBudget(self.limit_bytes // divisor)

    @staticmethod
    def compute_cost(decoded_bytes: int, file_bytes: int) -> int:
        """Returns the smallest limit that fits data of this size in memory and on disk."""
        return max(decoded_bytes, file_bytes // _MAX_BYTES_READ_PER_BUDGET_BYTE)
