"""run.json of formats 1 and 2, which holds only the run's identity."""

from collections.abc import Mapping
from typing import Any

from dreamtune.settings.migration import EARLIER_DEFAULTS


def earlier_identity(record: Mapping[str, Any]) -> dict[str, Any]:
    """The identity that such a record stands for. Empty if the record is."""
    identity = {name: value for name, value in record.items() if name != "format"}
    if record.get("format") == 1:  # it cut every caption, and did not say so
        identity.setdefault("max_tokens", EARLIER_DEFAULTS[1]["max_tokens"])
    return identity


def earlier_defaults(record: Mapping[str, Any]) -> dict[str, Any]:
    """What such a record's release took for the options that a command left open. Empty for a later format."""
    return dict(EARLIER_DEFAULTS.get(record.get("format", 0), {}))
