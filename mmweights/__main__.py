import sys

from mmweights.cli.main import main

sys.exit(main())
