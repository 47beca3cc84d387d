"""The command line, with two pretended GPUs and a short search: python -m tests.pretend profile ..."""

from cutlass_gen.cli import main
from cutlass_gen.core.target import Gpu
from cutlass_gen.profiler import channel, shortlist
from cutlass_gen.runtime import driver
from tests.pretend.worker import MODEL, described

driver.device_count = lambda: 2
driver.current_device = lambda: 0
driver.gpu_at = lambda ordinal: Gpu(**described(ordinal) | {"model": MODEL})
driver.is_held_exclusively = lambda ordinal: False
channel.WORKER_MODULE = "tests.pretend.worker"
shortlist._MOST_BINARIES = 6
main()
