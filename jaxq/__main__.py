import sys

from jaxq.cli import main

sys.exit(main())
