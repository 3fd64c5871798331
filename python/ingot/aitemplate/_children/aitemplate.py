"""What a child of `multiprocessing` imports. It inherits `sys.path`, but not the installed layer."""

import importlib
import sys

from ingot.aitemplate import install

del sys.modules[__name__]
install()
importlib.import_module(__name__)
