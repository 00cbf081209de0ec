"""Speed, memory and accuracy, as ratios to peers in the same run."""

import sys

from benchmarks.suite.names import ShortNames

sys.meta_path.append(ShortNames())
