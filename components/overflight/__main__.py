"""Entry point of `python -m overflight`, which is equivalent to the `overflight` command."""

import sys

from overflight.cli.main import main

sys.exit(main())
