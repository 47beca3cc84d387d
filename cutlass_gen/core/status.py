"""What a generated function returns. The numbers are part of the C contract."""

from dataclasses import dataclass

WORKSPACE_ALIGNMENT = 256
TENSOR_ALIGNMENT = 16  # The most that any kernel asks of a tensor.
CUDA_ERROR_BASE = 1000
MAX_CALL_SIZE = 2**30


@dataclass(frozen=True)
class Status:
    code: int
    name: str
    message: str
    blames_arguments: bool = False


STATUSES = (
    Status(0, "success", "success"),
    Status(1, "null_pointer", "a tensor pointer is null", True),
    Status(2, "misaligned", "a tensor or the workspace is not aligned as the header states", True),
    Status(3, "overlap", "out or the workspace overlaps another argument", True),
    Status(4, "workspace_too_small", "the workspace is null or smaller than the stated size", True),
    Status(5, "wrong_architecture", "the library was built for another GPU architecture"),
    Status(6, "tensor_map_refused", "the driver could not describe a tensor to TMA"),
    Status(7, "size_out_of_range", "a size is outside the range that the header states", True),
)
