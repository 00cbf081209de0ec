"""One file for each kind of data, named as the command names it. Each defines `KIND`, a `Kind`.

Nothing else lists the kinds, so a new one is a new file here.
"""

import pkgutil

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]
