"""The worker's process. It is apart from `worker`, which the package has imported by the time that this runs."""

import sys

from cutlass_gen.profiler.worker import serve

serve(int(sys.argv[1]), sys.argv[2])
