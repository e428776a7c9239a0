import sys

from opweld.cli import main

sys.exit(main())
