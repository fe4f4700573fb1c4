import sys

from collexport.cli.main import main

sys.exit(main())
