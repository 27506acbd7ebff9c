import sys

from hipsr_dsl.cli import main

sys.exit(main())
