"""spark-submit [OPTIONS] jobs/prepare.py CONFIG [key=value ...]"""

import sys

from distrec.cli import main

sys.exit(main(["prepare", *sys.argv[1:], "data.engine=spark"]))
