"""Values as bytes, for borders and for the store: they come back equal and of the same type.

Writing follows the value, and records each type that msgpack would lose (`writer`). Reading
follows the annotation, in two steps: `reader` rebuilds what was recorded, making only classes that
the annotation allows, and `expected` checks the result. Plain data needs neither step.

Each step works from a plan that is made once: a `Layout` for each class, and a tree of `Expected`
for each annotation. Refs come in through the `Refs` protocol.
"""

from unknot.values.codec import Codec, encode
from unknot.values.context import NO_REFS, Refs, TooMany, Trim, Unfit
from unknot.values.detached import Detached
from unknot.values.families import family_of, find_class, lineage_of
from unknot.values.format import MAX_DEPTH, is_exact
from unknot.values.hints import hint_in_method
from unknot.values.migration import migrated
from unknot.values.models import is_model
from unknot.values.outline import has_varying_default, outline
from unknot.values.records import detached_fields
from unknot.values.untyped import field_sizes, to_json
from unknot.values.verify import uncheckable

__all__ = [
    "MAX_DEPTH",
    "NO_REFS",
    "Codec",
    "Detached",
    "Refs",
    "TooMany",
    "Trim",
    "Unfit",
    "detached_fields",
    "encode",
    "family_of",
    "field_sizes",
    "find_class",
    "has_varying_default",
    "hint_in_method",
    "is_exact",
    "is_model",
    "lineage_of",
    "migrated",
    "outline",
    "to_json",
    "uncheckable",
]
