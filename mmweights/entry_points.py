"""What other programs call through the package's entry points. This imports nothing of theirs."""

import sys
from typing import Any


def lightning_callbacks() -> list[Any]:
    """Return the callbacks for a new Trainer of Lightning: none, unless the plugin is in use."""
    plugin = sys.modules.get("mmweights.lightning.plugin")
    return plugin.callbacks() if plugin else []
