"""`python -m nativeops`."""

import sys

from nativeops._debug.cli import main

sys.exit(main())
