"""Registers torch operators under names that two packages do not share."""

import hashlib

NAMESPACE = f"modspec_{hashlib.sha256(__name__.encode()).hexdigest()[:12]}"
"""An operator hides a loop whose length depends on the data from `torch.compile` and `export`."""
