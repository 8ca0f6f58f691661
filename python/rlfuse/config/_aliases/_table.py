"""The alias table, from verl 0.9.1's config and from the keys that ADPO's configs add.

`*` matches anything, and a key takes the first entry that matches it.
"""

from collections.abc import Mapping

from rlfuse.config._aliases._honoured import HONOURED
from rlfuse.config._aliases._rules import Rule
from rlfuse.config._aliases._unsupported import IGNORED, REFUSED

TABLE: Mapping[str, Rule] = {**HONOURED, **REFUSED, **IGNORED}
