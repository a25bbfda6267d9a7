import sys

from sgl_eagle3.cli.main import main

sys.exit(main())
