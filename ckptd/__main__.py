"""`python -m ckptd` is `ckptd`."""

import sys

from ckptd.cli import main

sys.exit(main())
