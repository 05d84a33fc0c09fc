"""What the fork server imports, once, for all the commands that it starts."""

import gc
import importlib
import pkgutil

import hybridproxy

# The product and its libraries import these when they first need them.
LAZY = [
    "pandas",
    "pyarrow.dataset",
    "pyarrow.pandas_compat",
    "pyiceberg.catalog.rest",
    "pyiceberg.catalog.sql",
    "pyiceberg.io.pyarrow",
    "sqlalchemy.dialects.sqlite",
]

for module in pkgutil.walk_packages(hybridproxy.__path__, "hybridproxy."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
for name in LAZY:
    importlib.import_module(name)
gc.freeze()  # or a child's first collection copies every page
